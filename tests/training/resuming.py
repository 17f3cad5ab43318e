"""Stopping a run with a signal, and comparing it with an unbroken one."""

import os
import signal
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from longctx.cli import main
from longctx.training.engines import Engine
from tests.training.runs import flags, read_metrics

EXACT = ("step", "epoch", "tokens", "target_tokens", "learning_rate", "loss", "grad_norm")


def run(keys, signal_in_step=None, number=signal.SIGUSR1, **changes):
    train_step = Engine.train_step

    def signalling(engine, step, objective, learning_rate):
        if step.number == signal_in_step and engine.distributed.rank == engine.distributed.world_size - 1:
            os.kill(os.getpid(), number)
        return train_step(engine, step, objective, learning_rate)

    with mock.patch.object(Engine, "train_step", signalling):
        return main(["train", *flags(**keys | changes)])


def unbroken(keys, **changes):
    folder = keys["output_dir"].with_name("unbroken")
    assert run(keys, output_dir=folder, **changes) == 0
    return folder


def assert_same_run(got, want, tolerance=0.0):
    tolerance = max(tolerance, 1e-3 * torch.cuda.is_available())  # a GPU's sums have no fixed order
    for name in EXACT:
        values = [[step[name] for step in read_metrics(folder)] for folder in (got, want)]
        assert values[0] == pytest.approx(values[1], rel=tolerance, abs=0), name
    weights = [load_file(folder / "final/model.safetensors") for folder in (got, want)]
    # AdamW turns rounding in a gradient that should be zero, as the keys' bias has, into whole steps.
    weights = [{name: w for name, w in each.items() if not (tolerance and "bias" in name)} for each in weights]
    torch.testing.assert_close(*weights, atol=10 * tolerance, rtol=0)
    assert not (got / "UNFINISHED").exists()


def checkpoints(keys):
    return sorted(int(path.name.split("-")[1]) for path in keys["output_dir"].glob("checkpoint-*"))
