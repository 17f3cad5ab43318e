"""An adapter carries what it was trained with, and trains on."""

import json

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import longctx
from longctx.cli import main
from tests.hf.models import assert_same_gradients
from tests.models.published import assert_gives, edit_json, load_published, save_wrapper, some_tokens, stored
from tests.parallel.ranks import on_ranks
from tests.training.runs import (
    flags,
    logits_after_training,
    one_large_batch,
    read_metrics,
    run_commands,
    save_model,
    train,
)


def save_adapter(folder, model, **settings):
    """As a user of plain PEFT would, with weights that have moved."""
    adapted = get_peft_model(model, LoraConfig(**{"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM"} | settings))
    for parameter in filter(lambda p: p.requires_grad, adapted.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted


def test_an_adapter_carries_its_rope(tmp_path, data, monkeypatch, capsys):
    base, adapter = save_model(tmp_path / "model", max_position_embeddings=16), tmp_path / "run/adapter"
    trained = logits_after_training(monkeypatch, tokens := some_tokens())
    train(tmp_path / "run", model_name_or_path=base, lora_r=2, rope_type="linear", **data)
    for text in (capsys.readouterr().out, (adapter / "README.md").read_text()):
        assert "RoPE: linear, factor 4 from 16 tokens, theta 10,000; the context is 64 tokens" in text
        assert "PEFT alone" in text
        assert "longctx.load_adapter(" in text
    assert_gives(longctx.load_adapter(adapter), tokens, trained[0])
    stock = AutoModelForCausalLM.from_pretrained(base, config=AutoConfig.from_pretrained(adapter / "base_config.json"))
    assert_gives(PeftModel.from_pretrained(stock, adapter), tokens, trained[0])

    train(tmp_path / "again", model_name_or_path=adapter, **data | {"learning_rate": 0})
    assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path / "again/final"), tokens, trained[0])
    assert_gives(longctx.load_adapter(tmp_path / "again/adapter"), tokens, trained[0])


def test_a_plain_adapter_has_nothing_to_warn_of(tmp_path, data, llama, capsys):
    train(tmp_path / "run", model_name_or_path=llama, lora_r=2, **data)
    assert "PEFT alone" not in capsys.readouterr().out + (tmp_path / "run/adapter/README.md").read_text()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "up_proj"], "use_rslora": True, "rank_pattern": {"up_proj": 5}}),
        ("llama", {"target_modules": r".*\.[kv]_proj", "use_dora": True, "modules_to_save": ["norm"]}),
        ("qwen2", {"target_modules": ["q_proj"], "bias": "lora_only"}),
        ("qwen3_moe", {"target_modules": "all-linear"}),
    ],
)
def test_a_step_from_an_adapter_is_pefts_own(tmp_path, data, rows, family, settings):
    base = save_model(tmp_path / "model", family)
    model = save_adapter(tmp_path / "adapter", AutoModelForCausalLM.from_pretrained(base), **settings)
    keys = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "max_steps": 1, "gradient_accumulation_steps": 4}
    (metrics,) = train(tmp_path / "run", model_name_or_path=tmp_path / "adapter", **data | keys)
    assert metrics["loss"] == pytest.approx(one_large_batch(model, rows)[0], rel=1e-5)
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5).step()
    model.save_pretrained(tmp_path / "stepped")
    assert_same_gradients(stored(tmp_path / "run/adapter"), stored(tmp_path / "stepped"), tolerance=1e-4)
    logits = model(tokens := some_tokens()).logits.detach()
    assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path / "run/final"), tokens, logits)
    assert_gives(PeftModel.from_pretrained(load_published(base), tmp_path / "run/adapter"), tokens, logits)


@pytest.mark.parametrize("made_on", ["the text-only class", "the wrapper with its tower"])
def test_an_adapter_of_a_vision_language_model(tmp_path, data, monkeypatch, made_on):
    base = save_wrapper(tmp_path / "model", "qwen3_5")
    stock = AutoModelForCausalLM.from_pretrained(base) if "text-only" in made_on else load_published(base)
    model = save_adapter(tmp_path / "adapter", stock, target_modules="all-linear")
    trained = logits_after_training(monkeypatch, tokens := some_tokens())
    keys = data | {"model_name_or_path": tmp_path / "adapter", "packing": False}
    train(tmp_path / "still", **keys | {"learning_rate": 0})
    assert_gives(model, tokens, trained[0])
    assert_gives(longctx.load_adapter(tmp_path / "adapter"), tokens, trained[0])

    train(tmp_path / "run", save_steps=2, **keys)
    assert main(["export", str(tmp_path / "run/checkpoint-2"), "--output_dir", str(tmp_path / "out")]) == 0
    assert_gives(PeftModel.from_pretrained(load_published(base), tmp_path / "out/adapter"), tokens, trained[1])
    before, after = stored(tmp_path / "adapter"), stored(tmp_path / "out/adapter")
    assert len(before) == len(after)
    assert all(torch.equal(before[key], after[key]) for key in before if "visual" in key)
    if "tower" in made_on:
        tower = load_published(tmp_path / "out/final").model.visual
        torch.testing.assert_close(tower.state_dict(), model.merge_and_unload().model.visual.state_dict())


@pytest.mark.parametrize("engine", ["fsdp", "zero2", "zero3"])
def test_on_sharding_engines(tmp_path, data, llama, engine):
    save_adapter(tmp_path / "adapter", load_published(llama), target_modules="all-linear")
    keys = data | {"model_name_or_path": tmp_path / "adapter", "optim": "sgd", "learning_rate": 0.3, "packing": False}
    want = train(tmp_path / "ddp", gradient_accumulation_steps=2, **keys)
    on_ranks(2, run_commands, [("train", keys | {"engine": engine, "output_dir": tmp_path / "run"}, None)])
    assert [step["loss"] for step in read_metrics(tmp_path / "run")] == pytest.approx([step["loss"] for step in want])
    assert_same_gradients(stored(tmp_path / "run/adapter"), stored(tmp_path / "ddp/adapter"), tolerance=1e-4)


@pytest.mark.parametrize(
    ("keys", "settings", "message"),
    [
        ({"lora_r": 16}, {}, "lora_r is 16, not 3"),
        ({"lora_r": 3, "lora_target_modules": "up_proj"}, {}, "up_proj, which is new"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
        ({}, {"base_model_name_or_path": "./gone"}, "./gone does not exist"),
        ({}, {"target_modules": ["q_proj", "k_proj"]}, "also needs"),
        ({}, {"r": 4}, "does not fit its base"),
        ({}, json.loads(json.dumps(IA3Config().to_dict())), "IA3"),
    ],
)
def test_what_cannot_be_continued_is_refused(tmp_path, data, llama, capsys, keys, settings, message):
    save_adapter(adapter := tmp_path / "adapter", load_published(llama), target_modules=["q_proj"])
    edit_json(adapter / "adapter_config.json", **settings)
    keys = flags(model_name_or_path=adapter, max_length=64, output_dir=tmp_path / "run", **data, **keys)
    assert main(["train", *keys]) == 1
    assert message in capsys.readouterr().err
