"""A run that is stopped in any way and started again is the unbroken run."""

import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

from longctx import atomic
from longctx.cli import main
from longctx.training.checkpoint import format as checkpoint_format
from longctx.training.engines import Engine
from longctx.training.runtime import stopping
from longctx_kernels import runtime
from tests.parallel.ranks import in_processes, on_ranks
from tests.training.resuming import assert_same_run, checkpoints, run, unbroken
from tests.training.runs import flags, labelled_rows, read_metrics, save_model, write_rows


@pytest.fixture
def keys(tmp_path):
    """Seven rows at two a step: step 5 is inside the second epoch, and step 4 is short."""
    data = write_rows(tmp_path / "d.jsonl", labelled_rows(60, 23, 41, 15, 33, 8, 52))
    return {
        "model_name_or_path": save_model(tmp_path / "model", "qwen2"), "dataset": data, "output_dir": tmp_path / "run",
        "max_length": 64, "dtype": "float32", "packing": False, "gradient_accumulation_steps": 2, "max_steps": 8,
        "learning_rate": 1e-2, "warmup_steps": 2, "weight_decay": 0.1,
    }  # fmt: skip


@pytest.mark.parametrize("changes", [{}, {"lora_r": 2, "lora_dropout": 0.3}, {"dtype": "bfloat16"}, {"optim": "sgd"}])
def test_signals_save_and_the_same_command_resumes(keys, changes):
    keys |= changes
    assert (run(keys, 2), checkpoints(keys)) == (0, [2])
    assert (run(keys, 5, signal.SIGTERM), checkpoints(keys)) == (143, [2, 5])
    assert not (keys["output_dir"] / "final").exists()
    assert run(keys) == 0
    assert_same_run(keys["output_dir"], unbroken(keys))


def in_one_group(commands):
    for keys, signal_in_step in commands:
        assert run(keys, signal_in_step) == 0
        if dist.is_initialized():
            dist.barrier()


@pytest.mark.parametrize(
    "engine", ["ddp", "fsdp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("zero1", "zero2")), "zero3"]
)
def test_every_engine(keys, tmp_path, engine):
    """On three ranks, which divide few weights evenly. An epoch is then two steps."""
    keys |= {"engine": engine, "max_steps": 5}
    offload = {"offload_optimizer": engine != "ddp", "offload_parameters": engine == "zero3"}
    variants = {"all": {"dtype": "bfloat16"}, "lora": {"lora_r": 2, "lora_dropout": 0.2, **offload}}
    commands = [
        (keys | changes | {"output_dir": tmp_path / name / folder}, signal_in_step)
        for name, changes in variants.items()
        for folder, signal_in_step in (("unbroken", None), ("run", 3), ("run", None))
    ]
    on_ranks(3, in_one_group, commands)
    for name in variants:
        assert (tmp_path / name / "run/checkpoint-3").exists()
        # DDP adds up its first step's gradients in another order, which bfloat16 can magnify.
        assert_same_run(tmp_path / name / "run", tmp_path / name / "unbroken", 1e-3 if engine == "ddp" else 0)


def alone(_, keys):
    runtime.INTERPRETED = False
    in_one_group([(keys | {"output_dir": keys["output_dir"].with_name("unbroken")}, None), (keys, 5), (keys, None)])


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["fsdp", "zero2", "zero3"])
@pytest.mark.parametrize("offload", [False, True])
def test_engines_over_nccl(keys, tmp_path, engine, offload):
    in_processes(1, alone, keys | {"engine": engine, "offload_optimizer": offload})
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_signals_reach_the_workers_of_num_processes(keys):
    """And killing the command leaves none of them behind."""
    keys |= {"num_processes": 2, "max_steps": 10**6}
    metrics = keys["output_dir"] / "metrics.jsonl"
    for number, status in ((signal.SIGUSR1, 0), (signal.SIGKILL, -signal.SIGKILL)):
        size = metrics.stat().st_size if metrics.exists() else 0
        command = [sys.executable, "-m", "longctx", "train", *flags(**keys)]
        with subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}) as process:
            while not metrics.exists() or metrics.stat().st_size <= size:
                assert process.poll() is None
                time.sleep(0.1)
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(number)
        assert process.returncode == status
        _, left = psutil.wait_procs(descendants, timeout=30)
        assert all(one.status() == psutil.STATUS_ZOMBIE for one in left)
        assert len(checkpoints(keys)) == 1


@pytest.mark.parametrize("changes", [{}, pytest.param({"lora_r": 2}, marks=pytest.mark.slow)])
def test_from_one_engine_and_number_of_ranks_to_another(keys, monkeypatch, changes):
    monkeypatch.setattr(checkpoint_format, "_FILE_BYTES", 5000)
    keys |= changes
    assert run(keys, 1) == 0
    on_ranks(2, in_one_group, [(keys | {"engine": "zero3", "gradient_accumulation_steps": 1}, 3)])
    shared = keys | {"sequence_parallel_size": 3}
    on_ranks(3, in_one_group, [(shared | {"engine": "fsdp"}, 5), (shared | {"engine": "zero2"}, 6)])
    assert (checkpoints(keys), run(keys)) == ([5, 6], 0)
    assert_same_run(keys["output_dir"], unbroken(keys), tolerance=1e-4)


def killed_at_the_nth_change_to_the_disk(keys, count):
    def counting(function):
        def counted(*args, **kwargs):
            nonlocal count
            if (count := count - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return counted

    for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
        setattr(os, name, counting(getattr(os, name)))
    torch.set_num_threads(1)
    raise SystemExit(run(keys))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_kill_9_again_and_again(keys, seed):
    keys |= {"save_steps": 2, "save_total_limit": 1}
    want, rng, kills = unbroken(keys), np.random.default_rng(seed), 0
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    while (keys["output_dir"] / "UNFINISHED").exists() or not (keys["output_dir"] / "final").exists():
        before = max(checkpoints(keys), default=0)
        process = context.Process(target=killed_at_the_nth_change_to_the_disk, args=(keys, rng.integers(45)))
        process.start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        assert max(checkpoints(keys), default=0) >= before
        kills += process.exitcode != 0
    assert kills >= 2
    assert not list(keys["output_dir"].glob("damaged*"))
    assert_same_run(keys["output_dir"], want, tolerance=1e-6)


@pytest.mark.parametrize("name", ["rank00000-00000.safetensors", "manifest.json", "metrics.jsonl"])
@pytest.mark.parametrize("damage", ["truncated", "flipped", "missing"])
def test_a_damaged_checkpoint_is_set_aside(keys, capsys, name, damage):
    assert run(keys, 5, save_steps=3) == 0
    file = keys["output_dir"] / "checkpoint-5" / name
    content = bytearray(file.read_bytes())
    content[content.index(b"5")] ^= 1
    file.write_bytes(content if damage == "flipped" else file.read_bytes()[:-9])
    if damage == "missing":
        file.unlink()
    with (keys["output_dir"] / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 6, "lo')
    assert run(keys) == 0
    printed = capsys.readouterr()
    assert f"{name} is damaged" in printed.err
    assert "Resuming from " + str(keys["output_dir"] / "checkpoint-3") in printed.out
    assert len(list(keys["output_dir"].glob("damaged-checkpoint-5*"))) == 1
    assert_same_run(keys["output_dir"], unbroken(keys))


@pytest.mark.parametrize(("full_at", "kept"), [("checkpoint-6", 3), ("final", 8)])
def test_a_full_disk(keys, capsys, full_at, kept):
    keys |= {"save_steps": 3, "save_total_limit": 1}

    def flush(path):
        if f".{full_at}.partial" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch.object(atomic, "_flush", flush):
        assert run(keys) == 1
    assert f"{full_at}: [Errno 28] No space left" in capsys.readouterr().err
    assert (checkpoints(keys), list(keys["output_dir"].glob(".*partial"))) == ([kept], [])
    assert run(keys) == 0
    assert_same_run(keys["output_dir"], unbroken(keys))


def test_max_runtime_and_saving_by_the_clock(keys, monkeypatch):
    assert (run(keys, max_runtime=1e-3), checkpoints(keys)) == (0, [1])
    assert (run(keys, max_runtime=1e-3), checkpoints(keys)) == (0, [1, 2])
    monkeypatch.setattr(stopping, "_SECONDS_BETWEEN_SAVES", 0)
    assert (run(keys, save_total_limit=3), checkpoints(keys)) == (0, [6, 7, 8])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed was 42, and is now 1"),
        ({"max_length": 128, "allow_recipe_change": True}, "max_length was 64"),
        ({"lora_r": 4}, "lora_r was 2"),
        ({"rope_theta": 1e6}, "rope_theta"),
        ({"optim": "sgd"}, "optim"),
        ({"learning_rate": 1}, "learning_rate was 0.01, and is now 1.0; change it back, or set allow_recipe_change"),
        ({"max_steps": 9}, "max_steps"),
        ({"max_steps": 1, "allow_recipe_change": True}, "is only 1"),
        ({"gradient_accumulation_steps": 1}, "set gradient_accumulation_steps 2"),
        ({"per_device_train_batch_size": 3}, "set gradient_accumulation_steps 2 and per_device_train_batch_size 1"),
        ({"resume_from_checkpoint": False}, "--overwrite_output_dir"),
        ({"resume_from_checkpoint": "run/checkpoint-9"}, "checkpoint-9/manifest.json is damaged or missing"),
        ("data", "other tokens"),
        ("weights", "frozen weights"),
        ("shape", "of another model"),
        ("version", "upgrade longctx"),
    ],
)
def test_a_change_that_would_make_the_resume_wrong_is_refused(keys, tmp_path, monkeypatch, capsys, changes, message):
    monkeypatch.chdir(tmp_path)
    keys |= {"lora_r": 2}
    assert run(keys, 2) == 0
    if changes == "data":
        write_rows(keys["dataset"], labelled_rows(60, 23, 41, 15, 33, 8, 52))
    elif changes == "version":
        (tmp_path / "run/checkpoint-2/manifest.json").write_text('{"format_version": 2}')
    elif isinstance(changes, str):
        other = {"initializer_range": 0.1} if changes == "weights" else {"intermediate_size": 64}
        save_model(keys["model_name_or_path"], "qwen2", **other)

    def contents():
        return {path: path.read_bytes() for path in keys["output_dir"].rglob("[!.]*") if path.is_file()}

    before = contents()
    assert run(keys | changes if isinstance(changes, dict) else keys) == 1
    assert message in capsys.readouterr().err
    assert contents() == before


def test_changes_that_are_harmless_or_asked_for(keys, tmp_path):
    keys |= {"lr_scheduler_type": "constant_with_warmup"}
    assert run(keys, 2, max_steps=4) == 0
    moved = shutil.copy(keys["dataset"], tmp_path / "moved.jsonl")
    assert run(keys, 4, dataset=moved, per_device_train_batch_size=2, gradient_accumulation_steps=1) == 0
    assert run(keys, learning_rate=1e-3, allow_recipe_change=True) == 0
    assert [step["learning_rate"] for step in read_metrics(keys["output_dir"])[2:]] == [1e-2] * 2 + [1e-3] * 4


def test_a_named_checkpoint_starts_a_branch_that_then_resumes_by_itself(keys):
    source = unbroken(keys, save_steps=3)
    keys |= {"resume_from_checkpoint": source / "checkpoint-3"}
    assert run(keys, 5) == 0
    shutil.rmtree(source / "checkpoint-3")
    assert run(keys) == 0
    assert_same_run(keys["output_dir"], source)


def test_a_finished_run_is_replaced_only_when_asked(keys, capsys):
    assert run(keys, save_steps=4) == 0
    assert run(keys, save_steps=4) == 1
    assert "finished run" in capsys.readouterr().err
    assert (run(keys, 2, overwrite_output_dir=True, seed=1), checkpoints(keys)) == (0, [2])
    assert (keys["output_dir"] / "final").exists()
    assert (run(keys, 3, overwrite_output_dir=True, seed=1), checkpoints(keys)) == (0, [2, 3])  # the same command
    assert (run(keys, 1, overwrite_output_dir=True, seed=1, resume_from_checkpoint=False), checkpoints(keys)) == (
        0,
        [1],
    )
    assert run(keys, seed=1) == 0
    assert_same_run(keys["output_dir"], unbroken(keys, seed=1))


def test_going_back_twice_and_extending_a_finished_run(keys):
    keys |= {"lr_scheduler_type": "constant_with_warmup", "save_steps": 1, "save_total_limit": "null"}
    assert run(keys, 3) == 0
    back = keys | {"resume_from_checkpoint": keys["output_dir"] / "checkpoint-2", "allow_recipe_change": True}
    assert (run(back, 4, learning_rate=0.5), run(back, max_steps=4)) == (0, 0)
    assert run(keys, overwrite_output_dir=True, resume_from_checkpoint=True) == 0
    assert_same_run(keys["output_dir"], unbroken(keys))


def test_a_run_that_finished_while_another_was_starting_is_kept(keys, capsys):
    train_step, others = Engine.train_step, [keys | {"max_steps": 2}]

    def after_another_run(engine, step, objective, learning_rate):
        if others:
            assert run(others.pop()) == 0
        return train_step(engine, step, objective, learning_rate)

    with mock.patch.object(Engine, "train_step", after_another_run):
        assert (run(keys), len(read_metrics(keys["output_dir"]))) == (1, 2)
    assert "since this one started" in capsys.readouterr().err


def test_two_runs_cannot_share_a_folder(keys, capsys):
    train_step, second = Engine.train_step, []

    def with_a_second_run(engine, step, objective, learning_rate):
        if step.number == 2:
            second.append(main(["train", *flags(**keys)]))
        return train_step(engine, step, objective, learning_rate)

    with mock.patch.object(Engine, "train_step", with_a_second_run):
        assert (run(keys), second) == (0, [1])
    assert "another process is training" in capsys.readouterr().err


@pytest.mark.parametrize("save_steps", [0, 1])
def test_weights_that_overflow_from_a_finite_gradient_are_not_saved(keys, monkeypatch, capsys, save_steps):
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: self.param_groups[0]["params"][0].data.div_(0))
    assert run(keys, optim="sgd", max_steps=1, save_steps=save_steps) == 1
    assert "finite, so nothing is saved" in capsys.readouterr().err
    assert (checkpoints(keys), (keys["output_dir"] / "final").exists()) == ([], False)


def test_a_gradient_that_is_not_finite_stops_before_the_update(keys, monkeypatch):
    assert run(keys, 2) == 0
    monkeypatch.setattr(Engine, "_backward", lambda self, loss: (loss * torch.inf).backward())
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: pytest.fail("the weights were updated"))
    assert (run(keys, 3), checkpoints(keys), len(read_metrics(keys["output_dir"]))) == (1, [2], 2)
