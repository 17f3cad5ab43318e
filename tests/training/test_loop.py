"""The loop is a library function: it returns a result, and leaves its process as it found it."""

import os
import signal
from unittest import mock

import pytest
import torch.distributed as dist

from longctx._compat.distributed import get_timeout
from longctx.commands.environment import rank_environment
from longctx.config import Recipe
from longctx.errors import UserError
from longctx.training.loop import train
from longctx.training.runtime.hooks import ProcessHooks
from tests.parallel.ranks import in_processes, on_ranks
from tests.training.runs import labelled_rows, read_metrics, save_model, write_rows


@pytest.fixture
def keys(tmp_path):
    return {
        "model_name_or_path": str(save_model(tmp_path / "model")), "output_dir": str(tmp_path / "run"),
        "dataset": str(write_rows(tmp_path / "d.jsonl", labelled_rows(20, 23, 31, 15))), "max_length": 32,
        "dtype": "float32", "max_steps": 3,
    }  # fmt: skip


def stop_and_resume(keys, **changes):
    """Two calls in one process. Neither may touch a signal handler or leave the environment changed."""
    environment = dict(os.environ)
    with (
        mock.patch.object(signal, "signal", side_effect=AssertionError("a handler was installed")),
        mock.patch.object(signal, "set_wakeup_fd", side_effect=AssertionError("signals were redirected")),
    ):
        stopped = train(Recipe(**keys, **changes, max_runtime=1e-3))
        resumed = train(Recipe(**keys, **changes))
    assert (stopped.finished, stopped.stop_reason, len(stopped.metrics)) == (False, "max_runtime", 1)
    assert (resumed.finished, resumed.stop_reason, str(resumed.output_dir)) == (True, None, keys["output_dir"])
    assert resumed.metrics == read_metrics(resumed.output_dir)
    assert [step["step"] for step in resumed.metrics] == [1, 2, 3]
    assert resumed.metrics[:1] == stopped.metrics
    assert (resumed.output_dir / "final/model.safetensors").exists()
    assert {name: os.environ.get(name) for name in environment} == environment
    assert not [name for name in os.environ.keys() - environment.keys() if "RANK" in name or "PYTORCH_" in name]


def test_twice_in_one_process(keys):
    stop_and_resume(keys)
    assert not dist.is_initialized()


def in_the_callers_group(keys):
    os.environ["MASTER_PORT"] = "29500"  # accelerate would set it; nothing connects to it
    group, timeout = dist.group.WORLD, get_timeout()
    stop_and_resume(keys)
    assert (dist.group.WORLD, get_timeout()) == (group, timeout)


def test_the_callers_process_group_survives_with_its_timeout(keys):
    on_ranks(2, in_the_callers_group, keys)


def in_groups_of_its_own(_, keys, engine):
    for changes in ({"max_runtime": 1e-3}, {}):
        recipe = Recipe(**keys, **changes, engine=engine)
        with rank_environment(recipe):
            result = train(recipe)
        assert (result.finished, dist.is_initialized(), "WORLD_SIZE" in os.environ) == (not changes, False, False)


@pytest.mark.parametrize("engine", ["fsdp", pytest.param("zero3", marks=pytest.mark.slow)])
def test_a_group_that_the_loop_made_is_destroyed_and_the_next_run_makes_another(keys, engine):
    in_processes(1, in_groups_of_its_own, keys, engine)


def test_hooks_can_stop_the_run(keys):
    hooks = mock.Mock(ProcessHooks)
    hooks.stop_requests.side_effect = [set(), {"SIGUSR1", "SIGTERM"}]
    result = train(Recipe(**keys), hooks)
    assert (result.stop_reason, len(result.metrics)) == ("SIGTERM", 2)
    assert (result.output_dir / "checkpoint-2").is_dir()
    hooks.on_train_begin.assert_called_once()


def test_an_environment_that_only_a_command_would_put_right_is_refused(keys, monkeypatch):
    with pytest.raises(UserError, match="engine fsdp needs a process group"):
        train(Recipe(**keys, engine="fsdp"))
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_VERSION", "2")
    with pytest.raises(UserError, match="ACCELERATE_USE_FSDP would have accelerate wrap"):
        train(Recipe(**keys))
