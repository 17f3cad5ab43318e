"""An export is the base, with the trained tensors replaced."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import longctx
from longctx.cli import main
from longctx.models.export import weight_files
from longctx.models.export.rounding import rounded
from longctx.training import loop
from tests.hf.families import tiny_family
from tests.hf.models import tiny_model
from tests.hf.models_page import listed_rows
from tests.hf.walk import EXACT
from tests.models.published import (
    WRAPPERS,
    assert_gives,
    assert_same_files,
    edit_json,
    load_published,
    save_wrapper,
    some_tokens,
    store,
    stored,
)
from tests.training.runs import flags, logits_after_training, save_model, train

LORA_OR_NOT = pytest.mark.parametrize("lora", [{}, {"lora_r": 4}], ids=["all weights", "lora"])


def shapes(weights):
    return {key: weight.shape for key, weight in weights.items()}


@LORA_OR_NOT
@pytest.mark.parametrize("family", WRAPPERS)
def test_a_vision_language_model_comes_out_whole(tmp_path, data, monkeypatch, family, lora):
    base, final, tokens = save_wrapper(tmp_path / "model", family), tmp_path / "run/final", some_tokens()
    (base / "my notes.txt").write_text("private")
    trained = logits_after_training(monkeypatch, tokens)
    train(tmp_path / "run", model_name_or_path=base, packing=False, **data, **lora)

    before, after = stored(base), stored(final)
    assert shapes(after) == shapes(before)
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed
    assert not [key for key in changed if "language_model" not in key and key != "lm_head.weight"]
    assert type(load_published(final)) is type(load_published(base))
    assert_gives(load_published(final), tokens, trained[0])
    for name in ("preprocessor_config.json", "video_preprocessor_config.json", "tokenizer.json"):
        assert (final / name).read_bytes() == (base / name).read_bytes()
    assert json.loads((final / "generation_config.json").read_text())["top_k"] == 20
    assert not (final / "my notes.txt").exists()
    if lora:
        adapter = tmp_path / "run/adapter"
        assert_gives(PeftModel.from_pretrained(load_published(base), adapter), tokens, trained[0])
        assert_gives(AutoPeftModelForCausalLM.from_pretrained(adapter), tokens, trained[0])
        assert_gives(longctx.load_adapter(adapter), tokens, trained[0])


@pytest.mark.parametrize(
    ("family", "name", "message"),
    [("phimoe", "router", "mlp.router chooses experts"), ("zamba2", "q_proj", "q_proj shares its weight")],
)
def test_linear_layers_that_lora_cannot_adapt(tmp_path, data, monkeypatch, capsys, family, name, message):
    """By default they get no adapter. Asked for by name, they are refused before a step is taken."""
    data = data | {"packing": False, "max_length": 64}
    tiny_family(family).save_pretrained(base := tmp_path / "model")
    trained = logits_after_training(monkeypatch, tokens := some_tokens())
    train(tmp_path / "run", model_name_or_path=base, lora_r=4, **data)
    assert_gives(longctx.load_adapter(tmp_path / "run/adapter"), tokens, trained[0], 1e-3)
    assert_gives(load_published(tmp_path / "run/final"), tokens, trained[0], 1e-3)

    keys = {"model_name_or_path": base, "lora_r": 4, "lora_target_modules": name} | data
    assert main(["train", *flags(output_dir=tmp_path / "other", **keys)]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "other/metrics.jsonl").exists()


@pytest.mark.slow
@LORA_OR_NOT
@pytest.mark.parametrize("family", [family for family, row in listed_rows().items() if row[0] == EXACT])
def test_every_family_is_exported_under_its_own_names(tmp_path, data, monkeypatch, family, lora):
    try:
        model = tiny_family(family)
        assert model.num_parameters() < 10**7
        model.save_pretrained(tmp_path / "model")
        loaded = load_published(tmp_path / "model")
        assert torch.equal(loaded.get_input_embeddings().weight, model.get_input_embeddings().weight)
    except Exception as error:
        pytest.skip(f"transformers cannot save and load a tiny one: {error}")
    trained = logits_after_training(monkeypatch, tokens := some_tokens())
    train(tmp_path / "run", model_name_or_path=tmp_path / "model", packing=False, **data, **lora)
    assert shapes(stored(tmp_path / "run/final")) == shapes(stored(tmp_path / "model"))
    assert_gives(load_published(tmp_path / "run/final", attn_implementation="eager"), tokens, trained[0], 1e-3)


@LORA_OR_NOT
@pytest.mark.parametrize("layout", ["without prefix", "tied twice", "tied but different", "pickle", "sharded"])
def test_the_ways_in_which_checkpoints_are_laid_out(tmp_path, data, monkeypatch, layout, lora):
    base = save_model(tmp_path / "model", "qwen2")
    weights = stored(base)
    if layout == "without prefix":  # as GPT-2 is
        store(base, weights := {key.removeprefix("model."): weight for key, weight in weights.items()})
    elif layout.startswith("tied"):  # as Qwen3-0.6B is
        head = weights["model.embed_tokens.weight"] + (layout == "tied but different") * torch.randn(97, 32)
        store(base, weights := weights | {"lm_head.weight": head})
    else:
        (base / "model.safetensors").unlink()
        if layout == "pickle":
            torch.save(weights, base / "pytorch_model.bin")
        else:
            tiny_model("qwen2").save_pretrained(base, max_shard_size=20000)
    monkeypatch.setattr(weight_files, "FILE_BYTES", 15000)
    trained = logits_after_training(monkeypatch, tokens := some_tokens())
    train(tmp_path / "run", model_name_or_path=base, **data, **lora)
    assert shapes(stored(tmp_path / "run/final")) == shapes(weights)
    assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path / "run/final"), tokens, trained[0])


def test_untouched_tensors_keep_their_bits_and_float32_ones_their_precision(tmp_path, data, llama):
    weights = {key: weight if "norm" in key else weight.half() for key, weight in stored(llama).items()}
    store(llama, weights)
    keys = {"lora_r": 2, "lora_target_modules": "q_proj", "lora_modules_to_save": "model.norm", "dtype": "bfloat16"}
    train(tmp_path / "run", model_name_or_path=llama, **data, **keys)
    for key, weight in stored(tmp_path / "run/final").items():
        assert weight.dtype == (torch.bfloat16 if "q_proj" in key else weights[key].dtype)
        assert torch.equal(weight, weights[key]) == ("q_proj" not in key and key != "model.norm.weight"), key


def test_the_base_may_be_deleted_during_the_run(tmp_path, data, llama, monkeypatch):
    train(tmp_path / "first", model_name_or_path=llama, lora_r=2, **data)
    export = loop.export_from_engine
    monkeypatch.setattr(loop, "export_from_engine", lambda *arguments: (shutil.rmtree(llama), export(*arguments)))
    train(tmp_path / "second", model_name_or_path=llama, lora_r=2, **data)
    assert_same_files(tmp_path / "first/final", tmp_path / "second/final")


@LORA_OR_NOT
def test_an_export_that_fails_leaves_a_checkpoint_to_export_from(tmp_path, data, llama, monkeypatch, capsys, lora):
    def full(*_):
        raise OSError(28, "No space left on device")

    keys = data | lora | {"model_name_or_path": llama, "max_length": 64, "dtype": "float32"}
    train(tmp_path / "whole", **keys)
    with monkeypatch.context() as patches:
        patches.setattr(weight_files, "save_file", full)
        assert main(["train", *flags(**keys, output_dir=tmp_path / "run")]) == 1
    error = capsys.readouterr().err
    assert f"cannot write {tmp_path / 'run/final'}" in error
    assert f"longctx export {tmp_path / 'run/checkpoint-2'}" in error
    assert main(["export", str(tmp_path / "run/checkpoint-2"), "--output_dir", str(tmp_path / "out")]) == 0
    assert_same_files(tmp_path / "out/final", tmp_path / "whole/final")


def test_an_adapter_does_not_name_a_base_that_its_run_has_replaced(tmp_path, data, llama, capsys):
    train(tmp_path / "run", model_name_or_path=llama, **data)
    train(tmp_path / "run", model_name_or_path=tmp_path / "run/final", lora_r=2, overwrite_output_dir=True, **data)
    assert "has replaced" in capsys.readouterr().out
    with pytest.raises(ValueError, match="names no base"):
        longctx.load_adapter(tmp_path / "run/adapter")


def test_a_new_template_replaces_the_processors_too(tmp_path, data):
    base = save_wrapper(tmp_path / "model", "gemma3")
    (base / "chat_template.json").write_text('{"chat_template": "{{ 1 }}"}')
    edit_json(base / "preprocessor_config.json", chat_template="{{ 1 }}")
    train(tmp_path / "run", model_name_or_path=base, chat_template="{{ 2 }}", **data)
    assert not any(b"{{ 1 }}" in path.read_bytes() for path in (tmp_path / "run/final").iterdir())
    assert AutoTokenizer.from_pretrained(tmp_path / "run/final").chat_template == "{{ 2 }}"


@pytest.mark.parametrize("seed", range(5))
def test_rounding_is_unbiased_repeatable_and_exact_where_it_can_be(seed):
    generator = torch.Generator().manual_seed(seed)
    base = (torch.randn(100_003, generator=generator) * 10.0 ** (seed - 3)).bfloat16()
    update = base.float().abs() * 2**-11 * torch.randn(len(base), generator=generator)  # a fraction of the spacing

    def kept(result):
        return ((result.float() - base.float()) @ update / update.square().sum()).item()

    result = rounded(base + update, torch.bfloat16, "a")
    assert kept((base + update).bfloat16()) < 0.1
    assert kept(result) == pytest.approx(1, abs=0.1)
    assert ((result.float() - (base + update)).abs() <= base.float().abs() * 2**-7).all()
    assert torch.equal(result, rounded(base + update, torch.bfloat16, "a"))
    assert not torch.equal(result, rounded(base + update, torch.bfloat16, "b"))
    assert torch.equal(rounded(base.float(), torch.bfloat16, "a"), base)


@pytest.mark.hub
@pytest.mark.slow
def test_bfloat16_keeps_what_five_lora_steps_have_learnt(tmp_path, monkeypatch):
    name, text = "HuggingFaceTB/SmolLM2-135M", Path(json.__file__).read_text()[:1200]
    (tmp_path / "text.txt").write_text(text)
    keys = {"dataset": tmp_path / "text.txt", "max_length": 512, "max_steps": 5, "lora_r": 16, "learning_rate": 2e-5}
    # Training in bfloat16 takes many minutes on a CPU, so only the export is. The base is the same in both.
    export = loop.export_from_engine

    def in_bfloat16(exporter, *rest):
        export(dataclasses.replace(exporter, recipe=dataclasses.replace(exporter.recipe, dtype="bfloat16")), *rest)

    monkeypatch.setattr(loop, "export_from_engine", in_bfloat16)
    train(tmp_path / "run", model_name_or_path=name, **keys)
    assert {weight.dtype for weight in stored(tmp_path / "run/final").values()} == {torch.bfloat16}
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids

    def loss(model):
        with torch.no_grad():
            return model(input_ids=tokens, labels=tokens).loss.item()

    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    before, exact = loss(base), PeftModel.from_pretrained(base, tmp_path / "run/adapter").merge_and_unload()
    fall = before - loss(exact)
    kept = (before - loss(AutoModelForCausalLM.from_pretrained(tmp_path / "run/final", dtype=torch.float32))) / fall
    for weight in exact.parameters():
        weight.data = weight.data.bfloat16().float()
    print(f"of a fall of {fall:.4f}, the export keeps {kept:.0%}, and nearest {(before - loss(exact)) / fall:.0%}")
    assert fall > 0
    assert kept >= 0.9


def test_a_new_eos_token_is_exported_and_stops_generation(tmp_path, data, llama):
    train(tmp_path / "run", model_name_or_path=llama, lora_r=2, add_special_tokens="<end>", eos_token="<end>", **data)
    for folder in (tmp_path / "run/final", tmp_path / "run/adapter"):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.eos_token == "<end>"
        assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [
            tokenizer.eos_token_id,
            2,
        ]
    assert json.loads((tmp_path / "run/final/config.json").read_text())["eos_token_id"] == tokenizer.eos_token_id
