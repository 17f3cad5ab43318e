"""Evaluation against the stock model on each document alone, and against training itself."""

import json

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from longctx.cli import main
from tests.hf.models import tiny_model
from tests.parallel.ranks import on_ranks
from tests.training.resuming import run
from tests.training.runs import flags, labelled_rows, read_metrics, run_commands, save_model, train, write_rows


@pytest.fixture
def rows():
    return labelled_rows(64, 23, 41, 15, 33)


@pytest.fixture
def keys(tmp_path, rows):
    data = write_rows(tmp_path / "d.jsonl", rows)
    model = save_model(tmp_path / "model", "gemma3")  # which caps its logits
    return {"model_name_or_path": model, "dataset": data, "eval_dataset": data, "max_length": 64, "dtype": "float32"}


def results(folder, name):
    return json.loads((folder / "eval" / name / "results.json").read_text())


@torch.no_grad()
def assert_as_stock(got, model, rows):
    losses = torch.full((len(rows), 64), torch.nan)
    for own, row in zip(losses, rows, strict=True):
        logits, labels = model(torch.tensor([row["input_ids"]])).logits[0, :-1], torch.tensor(row["labels"][1:])
        each = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        own[1 : len(labels) + 1] = each.masked_fill(labels == -100, torch.nan)
    assert got["loss"] == pytest.approx(losses.nanmean().item(), rel=1e-5)
    assert sum(part["target_tokens"] for part in got["loss_by_position"]) == losses.isfinite().sum()
    for part in got["loss_by_position"]:
        assert part["loss"] == pytest.approx(losses[:, part["start"] : part["end"]].nanmean().item(), rel=1e-5)


@pytest.mark.parametrize("batching", [{}, {"packing": False, "per_device_train_batch_size": 3}])
def test_loss_and_loss_by_position(tmp_path, keys, rows, batching):
    assert main(["eval", *flags(**keys, **batching, output_dir=tmp_path)]) == 0
    assert_as_stock(results(tmp_path, "base"), tiny_model("gemma3"), rows)
    assert (tmp_path / "eval/base/loss_by_position.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_held_out_loss_is_the_training_loss_at_learning_rate_0(tmp_path, keys, dtype):
    keys |= {"model_name_or_path": save_model(tmp_path / "moe", "qwen3_moe", output_router_logits=True), "dtype": dtype}
    (step,) = train(tmp_path / "run", **keys, learning_rate=0, gradient_accumulation_steps=8)
    assert step["eval_loss"] == pytest.approx(step["loss"], rel=1e-5)


def test_evaluating_changes_nothing_of_the_training(tmp_path, keys, rows):
    keys |= {"lora_r": 2, "lora_dropout": 0.5, "lora_target_modules": "q_proj,lm_head", "learning_rate": 0.03}
    with_evaluation = train(tmp_path / "a", **keys, max_steps=5, eval_steps=2)
    without = train(tmp_path / "b", **keys | {"eval_dataset": "null"}, max_steps=5)
    assert [step["loss"] for step in with_evaluation] == pytest.approx([step["loss"] for step in without], rel=1e-5)
    assert [step["step"] for step in with_evaluation if "eval_loss" in step] == [2, 4, 5]
    assert main(["eval", str(tmp_path / "a/resolved_recipe.yaml")]) == 0
    for name in ("step-5", "final"):
        assert_as_stock(results(tmp_path / "a", name), AutoModelForCausalLM.from_pretrained(tmp_path / "a/final"), rows)


@pytest.mark.parametrize(
    ("engine", "ranks", "sharing"),
    [
        ("fsdp", 4, 2),
        pytest.param("zero2", 2, 1, marks=pytest.mark.slow),
        pytest.param("ddp", 3, 3, marks=pytest.mark.slow),
        pytest.param("zero3", 4, 2, marks=pytest.mark.slow),
    ],
)
def test_on_several_ranks(tmp_path, keys, rows, engine, ranks, sharing):
    keys |= {"engine": engine, "sequence_parallel_size": sharing, "output_dir": tmp_path / "run", "max_steps": 2}
    keys |= {"learning_rate": 1e-2, "eval_steps": 1, "save_steps": 1}
    on_ranks(ranks, run_commands, [("train", keys, None), ("eval", keys | {"output_dir": tmp_path}, None)])
    final = AutoModelForCausalLM.from_pretrained(tmp_path / "run/final")
    assert_as_stock(results(tmp_path / "run", "step-2"), final, rows)
    assert_as_stock(results(tmp_path, "base"), tiny_model("gemma3"), rows)


def test_final_keeps_the_rope_that_it_was_trained_with_unless_a_flag_says_otherwise(tmp_path, keys):
    train(tmp_path / "run", **keys | {"max_length": 512, "eval_tasks": "loss"}, rope_type="linear")
    for flag, factor in (([], 2), (["--rope_factor", "8"], 8)):
        assert main(["eval", str(tmp_path / "run/resolved_recipe.yaml"), "--max_length", "2048", *flag]) == 0
        assert results(tmp_path / "run", "final")["rope_parameters"]["full_attention"]["factor"] == factor


def test_results_that_cannot_be_written_do_not_cost_the_run(tmp_path, keys):
    (tmp_path / "eval").write_text("in the way")
    assert "eval_loss" in train(tmp_path, **keys)[-1]
    assert (tmp_path / "final").exists()


def test_only_evaluation_may_go_beyond_the_models_context(tmp_path, keys):
    keys |= {"max_length": 300, "output_dir": tmp_path / "run", "eval_tasks": "loss"}
    assert (main(["train", *flags(**keys)]), main(["eval", *flags(**keys)])) == (1, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval_dataset": "null"}, "eval_dataset is not set"),
        ({"eval_dataset": "{path: a, weight: 2}"}, "takes no weight"),
        ({"needle_lengths": 60}, "needles need"),
        ({"needle_lengths": "32,128"}, "beyond max_length"),
        ({"needle_depths": 50}, "at most 1"),
        ({"eval_tasks": "ppl"}, "loss, needles"),
    ],
)
def test_mistakes_are_named(tmp_path, keys, capsys, changes, message):
    assert main(["eval", *flags(**keys | changes, output_dir=tmp_path)]) == 1
    assert message in capsys.readouterr().err


def test_tensorboard_has_each_step_once_after_a_resume(tmp_path, keys):
    keys |= {"output_dir": tmp_path / "run", "max_steps": 6, "eval_steps": 2, "report_to": "tensorboard"}
    assert run(keys, 4, save_steps=2) == 0
    (tmp_path / "run/checkpoint-4/manifest.json").unlink()
    assert run(keys) == 0
    events, metrics = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload(), read_metrics(tmp_path / "run")
    for name in ("loss", "eval_loss"):
        logged = [(event.step, event.value) for event in events.Scalars(name)]
        assert logged == [(step["step"], np.float32(step[name])) for step in metrics if name in step]
