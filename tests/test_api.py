"""`longctx.train` trains as the command does, inside a program that goes on afterwards."""

import inspect
import json
import os
import signal
import subprocess
import sys
from unittest import mock

import datasets
import pytest
import yaml

import longctx
from longctx.cli import main
from longctx.recipe_files import KEYS
from longctx.training.engines import Engine
from tests.training.resuming import assert_same_run
from tests.training.runs import (
    ONE_SGD_STEP,
    assert_took_the_large_batchs_step,
    flags,
    labelled_rows,
    read_metrics,
    save_model,
    write_rows,
)

SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1)


@pytest.fixture
def rows():
    return labelled_rows(20, 23, 31, 15)


@pytest.fixture
def keys(tmp_path, rows):
    model, data = save_model(tmp_path / "model"), datasets.Dataset.from_list(rows)
    keys = {"model_name_or_path": model, "dataset": data, "output_dir": tmp_path / "run", "dtype": "float32"}
    return keys | {"max_length": 32, "max_steps": 3}


def process_state():
    return dict(os.environ), [signal.getsignal(number) for number in SIGNALS]


def signalled_in_step_2(*numbers):
    train_step = Engine.train_step

    def signalling(engine, step, *rest):
        for number in numbers * (step.number == 2):
            signal.raise_signal(number)
        return train_step(engine, step, *rest)

    return mock.patch.object(Engine, "train_step", signalling)


def test_a_dataset_trains_stops_and_resumes_as_its_file_does_under_the_command(keys, rows, tmp_path):
    before = process_state()
    stopped, resumed = longctx.train(**keys, max_runtime=1e-3), longctx.train(keys)
    assert process_state() == before
    assert (stopped.finished, len(stopped.metrics), resumed.finished) == (False, 1, True)
    assert resumed.metrics == read_metrics(resumed.output_dir)
    from_file = {"dataset": write_rows(tmp_path / "d.jsonl", rows), "output_dir": tmp_path / "command"}
    assert main(["train", *flags(**keys | from_file)]) == 0
    assert_same_run(resumed.output_dir, tmp_path / "command")
    with pytest.raises(ValueError, match=r"passed to longctx\.train from Python; give dataset again"):
        longctx.train(resumed.output_dir / "resolved_recipe.yaml")


def test_keywords_override_a_recipe_and_datasets_go_wherever_paths_do(keys, rows, tmp_path):
    (tmp_path / "r.yaml").write_text("dataset: missing.jsonl\nmax_steps: 99\nlearning_rate: 1e-3\neval_tasks: loss\n")
    splits = datasets.DatasetDict(train=keys["dataset"], test=keys["dataset"].select([0]))
    mixed = [{"path": splits, "weight": 2}, write_rows(tmp_path / "d.jsonl", rows[:2])]
    result = longctx.train(tmp_path / "r.yaml", **keys | {"dataset": mixed}, eval_dataset=splits["test"])
    assert (len(result.metrics), result.metrics[0]["learning_rate"]) == (3, 1e-3)
    assert "eval_loss" in result.metrics[-1]


def test_mistakes_are_raised_together_and_change_nothing(keys):
    before = process_state()
    with pytest.raises(ValueError, match=r"(?s)3 problems.*max_length.*did you mean learning_rate.*does not exist"):
        longctx.train(**keys | {"max_length": 1}, learning_rat=1, eval_dataset="missing.jsonl")
    with pytest.raises(ValueError, match="31 tokens"):
        longctx.train(**keys | {"max_length": 30})
    assert process_state() == before
    assert not keys["output_dir"].exists()


@pytest.mark.parametrize(("presses", "saved"), [(1, True), (2, False)])
def test_ctrl_c_saves_and_then_interrupts_the_program(keys, presses, saved):
    former = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    try:
        with signalled_in_step_2(*[signal.SIGINT] * presses), pytest.raises(KeyboardInterrupt):
            longctx.train(**keys)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, former)
    assert (keys["output_dir"] / "checkpoint-2").is_dir() == saved


def test_a_handler_of_the_programs_own_keeps_its_signal(keys):
    former = signal.signal(signal.SIGTERM, handler := mock.Mock())
    try:
        with signalled_in_step_2(signal.SIGTERM, signal.SIGUSR1):
            result = longctx.train(**keys)
    finally:
        signal.signal(signal.SIGTERM, former)
    handler.assert_called_once()
    assert (result.stop_reason, len(result.metrics)) == ("SIGUSR1", 2)


def test_its_keys_can_be_completed_without_importing_torch():
    assert list(inspect.signature(longctx.train).parameters) == ["recipe", *KEYS, "keys"]
    program = "import sys, longctx; longctx.train; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_it_starts_the_processes_that_it_is_asked_for(keys, rows, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    before = process_state()
    result = longctx.train(**keys | ONE_SGD_STEP, num_processes=2, packing=False, gradient_accumulation_steps=2)
    assert (result.finished, result.metrics, process_state()) == (True, read_metrics(result.output_dir), before)
    assert_took_the_large_batchs_step(result.output_dir, rows)


PROGRAM = """
import contextlib, json, os, sys
import datasets, longctx

keys, rows = map(json.loads, sys.argv[1:])
keys["dataset"], before = datasets.Dataset.from_list(rows), dict(os.environ)
first = longctx.train(**keys, output_dir="first")
with contextlib.suppress(ValueError):
    longctx.train(**keys | {"max_length": 16}, output_dir="refused")
keys |= {"engine": "fsdp", "sequence_parallel_size": 2, "gradient_accumulation_steps": 2}
second = longctx.train(**keys, output_dir="second")
assert first.finished and second.finished and len(second.metrics) == 1 and dict(os.environ) == before
"""


def test_several_calls_under_a_launcher(keys, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "program.py").write_text(PROGRAM)
    settings = {"model_name_or_path": str(keys["model_name_or_path"]), "max_length": 32, "packing": False}
    settings |= ONE_SGD_STEP | {"per_device_train_batch_size": 2}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "program.py"]
    result = subprocess.run(
        [*torchrun, *map(json.dumps, (settings, rows))], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for name in ("first", "second"):
        assert_took_the_large_batchs_step(tmp_path / name, rows)
    assert yaml.safe_load((tmp_path / "second/resolved_recipe.yaml").read_text())["engine"] == "fsdp"
