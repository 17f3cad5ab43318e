"""When things happen in a run: the learning rate at each step, checkpoints and evaluations."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import TrainingArguments, get_scheduler
from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION

from longctx.config import Recipe
from longctx.config.schedules import SCHEDULE_KWARGS
from longctx.errors import UserError
from longctx.recipe_files.foreign.trl_table import REFUSED_VALUES
from longctx.training.optimizer import learning_rate_schedule
from longctx.training.run_folder import list_checkpoints
from tests.training.resuming import assert_same_run, run, unbroken
from tests.training.runs import labelled_rows, read_metrics, save_model, write_rows

SETTINGS = {
    "cosine_with_min_lr": {"min_lr": 1e-4},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1, "warmup_lr_rate": 0.2},
    "cosine_with_restarts": {"num_cycles": 2},
    "polynomial": {"lr_end": 1e-4, "power": 2},
    "warmup_stable_decay": {"num_decay_steps": 6, "min_lr_ratio": 0.1, "decay_type": "1-sqrt"},
}


@pytest.fixture
def keys(tmp_path):
    """Three steps an epoch, for three epochs."""
    rows = write_rows(tmp_path / "d.jsonl", labelled_rows(20, 23, 31, 15, 9))
    held_out = write_rows(tmp_path / "e.jsonl", labelled_rows(12))
    return {
        "model_name_or_path": save_model(tmp_path / "model"), "dataset": rows, "eval_dataset": held_out,
        "output_dir": tmp_path / "run", "max_length": 32, "packing": False, "per_device_train_batch_size": 2,
        "num_train_epochs": 3, "eval_tasks": "loss", "save_total_limit": "null", "dtype": "float32",
    }  # fmt: skip


def test_each_of_transformers_schedules_is_taken_with_all_its_settings_or_refused():
    for kind, function in TYPE_TO_SCHEDULER_FUNCTION.items():
        if kind.value not in REFUSED_VALUES["lr_scheduler_type"]:
            given = {"optimizer", "num_warmup_steps", "num_training_steps", "last_epoch"}
            assert inspect.signature(function).parameters.keys() - given == set(SCHEDULE_KWARGS[kind.value])


@pytest.mark.parametrize("schedule", SCHEDULE_KWARGS)
def test_the_learning_rate_is_that_of_transformers(schedule):
    ratio, settings = 0.0 if schedule == "constant" else 0.13, SETTINGS.get(schedule)
    keys = {"lr_scheduler_type": schedule, "lr_scheduler_kwargs": settings, "warmup_ratio": ratio}
    ours = learning_rate_schedule(Recipe(model_name_or_path="m", learning_rate=0.003, **keys), 20)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.003)
    warmup = TrainingArguments.get_warmup_steps(type("Arguments", (), {"warmup_steps": ratio}), 20)
    theirs = get_scheduler(schedule, optimizer, warmup, 20, settings)
    for done in range(20):
        assert ours(done) == pytest.approx(theirs.get_last_lr()[0], rel=1e-12)
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize(
    ("schedule", "settings", "message"),
    [
        ("cosine", {"min_lr": 0.1}, "use cosine_with_min_lr"),
        ("constant", {"power": 1}, "no setting 'power'"),
        ("cosine_with_min_lr", None, "needs one of min_lr"),
        ("cosine_with_min_lr", {"min_lr": "low"}, "takes a number"),
        ("polynomial", {"lr_end": 1.0}, "smaller than initial lr"),
        ("inverse_sqrt", {"timescale": 0}, "division by zero"),
    ],
)
def test_settings_that_do_not_fit_the_schedule(schedule, settings, message):
    with pytest.raises(UserError, match=message):
        learning_rate_schedule(
            Recipe(model_name_or_path="m", lr_scheduler_type=schedule, lr_scheduler_kwargs=settings), 9
        )


@pytest.mark.parametrize(
    ("changes", "saved", "evaluated"),
    [
        ({"save_strategy": "epoch", "eval_strategy": "epoch"}, [3, 6, 9], [3, 6, 9]),
        ({"save_steps": 0.4, "eval_steps": 0.5}, [4, 8], [5, 9]),
        ({"save_strategy": "no", "eval_strategy": "no"}, [], []),
    ],
)
def test_saving_and_evaluating_by_epoch_by_share_or_never(keys, changes, saved, evaluated):
    assert run(keys, **changes) == 0
    assert sorted(list_checkpoints(keys["output_dir"])) == saved
    assert [step["step"] for step in read_metrics(keys["output_dir"]) if "eval_loss" in step] == evaluated


def test_a_new_schedule_resumes_exactly_and_not_with_other_settings(keys, capsys):
    keys |= {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": "{min_lr_rate: 0.1}"}
    keys |= {"warmup_ratio": 0.3, "num_train_epochs": 2, "eval_strategy": "no"}
    assert run(keys, signal_in_step=2) == 0
    assert run(keys, lr_scheduler_kwargs="{min_lr_rate: 0.2}") == 1
    assert "lr_scheduler_kwargs was" in capsys.readouterr().err
    assert run(keys) == 0
    assert_same_run(keys["output_dir"], unbroken(keys))


@pytest.mark.parametrize(("damaged", "turns"), [(False, "last"), (True, "all")])
def test_only_a_resumed_run_keeps_the_default_of_an_earlier_release(tmp_path, monkeypatch, damaged, turns):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored"))
    if damaged:
        Path("unfinished/checkpoint-2/rank00000-00000.safetensors").write_bytes(b"")
    assert run({"config": "recipe.yaml"}, output_dir="unfinished", save_steps=1) == 0
    manifest = json.loads(Path("unfinished/checkpoint-3/manifest.json").read_text())
    assert manifest["identity"]["reasoning_turns"] == turns
