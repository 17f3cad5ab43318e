"""`longctx export` and `longctx eval` of a checkpoint."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from longctx.cli import main
from tests.hf.models import assert_same_gradients
from tests.models.published import (
    CHAT,
    TEMPLATE,
    assert_gives,
    assert_same_files,
    load_published,
    some_tokens,
    store,
    stored,
)
from tests.parallel.ranks import on_ranks
from tests.training.runs import (
    flags,
    labelled_rows,
    one_large_batch,
    read_metrics,
    run_commands,
    save_model,
    train,
    write_rows,
)

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def rows():
    return labelled_rows(60, 23, 41, 15)


@pytest.fixture
def base(tmp_path, rows):
    keys = {"learning_rate": 1e-2, "lr_scheduler_type": "constant", "max_steps": 2, "save_steps": 1, "packing": False}
    model = save_model(tmp_path / "model", "qwen3_moe", hidden_size=64, intermediate_size=64)
    return keys | {"model_name_or_path": model, "dataset": write_rows(tmp_path / "d.jsonl", rows)}


def export(checkpoint, output_dir, *more):
    return main(["export", str(checkpoint), "--output_dir", str(output_dir), *map(str, more)])


@pytest.mark.parametrize(
    "keys",
    [
        {"dtype": "bfloat16"},
        {"dtype": "bfloat16", "lora_r": 2, "rope_type": "yarn", "rope_factor": 2},
        {"dtype": "bfloat16", "optim": "adamw_torch_8bit"},
        {"lora_r": 2, "lora_target_modules": "q_proj", "load_in_4bit": True},
        {"random_init": True},
        {"random_init": True, "lora_r": 2},
    ],
    ids=str,
)
def test_an_export_is_the_runs_own_bit_for_bit(tmp_path, base, keys):
    train(tmp_path / "run", **base, **keys)
    base["dataset"].unlink()
    alone = shutil.move(tmp_path / "run/checkpoint-2", tmp_path / "alone")
    assert export(alone, tmp_path / "out") == 0
    for name in ("final", "adapter") if "lora_r" in keys else ("final",):
        assert_same_files(tmp_path / "out" / name, tmp_path / "run" / name)


def test_a_checkpoint_of_several_ranks_holds_its_template_and_tokens(tmp_path, base):
    (template := tmp_path / "t.jinja").write_text(TEMPLATE)
    keys = {"dataset": write_rows(tmp_path / "chat.jsonl", [{"messages": CHAT}] * 4), "chat_template": template}
    keys |= {"add_special_tokens": "<|over|>", "lora_r": 2, "engine": "fsdp", "output_dir": tmp_path / "run"}
    on_ranks(2, run_commands, [("train", base | keys, None)])
    template.unlink()
    assert export(tmp_path / "run/checkpoint-2", tmp_path / "out") == 0
    for name in ("final", "adapter"):
        assert_same_files(tmp_path / "out" / name, tmp_path / "run" / name)
    assert (tmp_path / "out/final/chat_template.jinja").read_text() == TEMPLATE


@pytest.mark.parametrize("keys", [{}, {"load_in_4bit": True}], ids=str)
def test_a_base_that_has_moved_is_found_and_one_that_has_changed_is_refused(tmp_path, base, capsys, keys):
    train(tmp_path / "run", **base, **keys, lora_r=2, lora_target_modules="q_proj")
    checkpoint, moved = tmp_path / "run/checkpoint-2", base["model_name_or_path"].rename(tmp_path / "moved")
    assert export(checkpoint, tmp_path / "out") == 1
    assert "--model_name_or_path" in capsys.readouterr().err
    assert export(checkpoint, tmp_path / "out", "--model_name_or_path", moved) == 0
    assert_same_files(tmp_path / "out/final", tmp_path / "run/final")
    assert json.loads((tmp_path / "out/adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        moved
    )

    weights = stored(moved)
    weights["model.layers.1.self_attn.o_proj.weight"][3, 3] += 0.5
    store(moved, weights)
    assert export(checkpoint, tmp_path / "other", "--model_name_or_path", moved) == 1
    assert "was not trained on the weights of" in capsys.readouterr().err
    assert not (tmp_path / "other/final").exists()


def test_export_replaces_only_its_own_and_only_when_asked(tmp_path, base, capsys):
    train(run := tmp_path / "run", **base)
    kept = stored(run / "final")
    for arguments, message in (
        ((run / "checkpoint-1", run), "--overwrite_output_dir"),
        ((run, tmp_path / "out"), "did you mean"),
        ((run / "checkpoint-9", tmp_path / "out"), "does not exist"),
    ):
        assert export(*arguments) == 1
        assert message in capsys.readouterr().err
    assert_same_gradients(stored(run / "final"), kept, tolerance=0)
    assert export(run / "checkpoint-1", run, "--overwrite_output_dir") == 0
    assert not torch.equal(stored(run / "final")["lm_head.weight"], kept["lm_head.weight"])

    (tmp_path / "theirs/final").mkdir(parents=True)
    (tmp_path / "theirs/final/thesis.txt").write_text("mine")
    assert export(run / "checkpoint-1", tmp_path / "theirs", "--overwrite_output_dir") == 1
    assert [path.name for path in (tmp_path / "theirs/final").iterdir()] == ["thesis.txt"]

    shard = next((run / "checkpoint-2").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"\1\2\3\4")
    assert export(run / "checkpoint-2", tmp_path / "out") == 1
    assert "damaged" in capsys.readouterr().err


@pytest.mark.parametrize("lora", [{}, {"lora_r": 2, "rope_type": "linear", "rope_factor": 2}], ids=str)
def test_eval_measures_the_checkpoint_that_it_is_given(tmp_path, base, rows, lora):
    train(run := tmp_path / "run", **base, **lora)
    train(tmp_path / "shorter", **base | {"max_steps": 1}, **lora)
    want = one_large_batch(AutoModelForCausalLM.from_pretrained(tmp_path / "shorter/final"), rows)[0]
    keys = flags(eval_dataset=base["dataset"], eval_tasks="loss", max_length=64, dtype="float32")
    recipe, checkpoint = str(run / "resolved_recipe.yaml"), run / "checkpoint-1"
    commands = [
        ([recipe, *flags(resume_from_checkpoint=checkpoint)], run / "eval/checkpoint-1"),
        (flags(resume_from_checkpoint=checkpoint, output_dir=tmp_path / "a"), tmp_path / "a/eval/checkpoint-1"),
        (flags(model_name_or_path=checkpoint, output_dir=tmp_path / "b"), tmp_path / "b/eval/checkpoint-1"),
        (
            [str(tmp_path / "shorter/resolved_recipe.yaml"), "--resume_from_checkpoint"],
            tmp_path / "shorter/eval/checkpoint-1",
        ),
    ]
    if lora:
        commands.append(
            (
                flags(model_name_or_path=tmp_path / "shorter/adapter", output_dir=tmp_path / "c"),
                tmp_path / "c/eval/base",
            )
        )
    for arguments, folder in commands:
        assert main(["eval", *arguments, *keys]) == 0
        assert json.loads((folder / "results.json").read_text())["loss"] == pytest.approx(want, rel=1e-5)


def test_a_checkpoint_is_not_taken_for_a_model(tmp_path, base, capsys):
    train(tmp_path / "run", **base)
    keys = base | {"model_name_or_path": tmp_path / "run/checkpoint-2", "output_dir": tmp_path / "next"}
    assert main(["train", *flags(**keys)]) == 1
    assert "longctx export" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_vision_language_run_of_the_first_release_resumes_and_exports(tmp_path, monkeypatch, family):
    """That release trained Qwen3.5 without its tower, under other names, and counted Gemma's tower in its checksum."""
    monkeypatch.chdir(shutil.copytree(STORED / family, tmp_path / family))
    tokens, first_release = some_tokens(), AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    logits = PeftModel.from_pretrained(first_release, "run/adapter")(input_ids=tokens).logits.detach()
    assert export("run/checkpoint-2", "out") == 0
    assert_gives(load_published(Path("out/final")), tokens, logits)
    assert_gives(
        PeftModel.from_pretrained(load_published(Path("model"), dtype=torch.float32), "out/adapter"), tokens, logits
    )

    keys = flags(resume_from_checkpoint="run/checkpoint-1", output_dir="resumed")
    assert main(["train", "run/resolved_recipe.yaml", *keys]) == 0
    assert read_metrics(Path("resumed"))[-1]["loss"] == pytest.approx(read_metrics(Path("run"))[-1]["loss"], rel=1e-4)
    assert_gives(load_published(Path("resumed/final")), tokens, logits, 1e-3)
