"""Slow I/O on one rank ends no job, and a rank that hangs within a step does, after `ddp_timeout`."""

import contextlib
import datetime
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from longctx import atomic
from longctx._compat.distributed import get_timeout, set_timeout
from longctx.cli import main
from longctx.parallel.groups import Groups
from longctx.recipe_files import load_recipe
from longctx.training import loop
from longctx.training.checkpoint import format as checkpoint_format
from longctx.training.engines import DdpEngine, Engine, FsdpEngine, ZeroEngine
from longctx.training.run_folder import RunFolder
from tests.parallel.ranks import in_processes, on_ranks
from tests.training.runs import flags, labelled_rows, save_model, write_rows

TIMEOUT = 3


@pytest.fixture
def keys(tmp_path):
    return {
        "model_name_or_path": save_model(tmp_path / "model"), "output_dir": tmp_path / "run", "max_steps": 1,
        "dataset": write_rows(tmp_path / "d.jsonl", labelled_rows(20, 23)), "max_length": 32, "dtype": "float32",
        "ddp_timeout": TIMEOUT, "save_steps": 1,
    }  # fmt: skip


def delayed(owner, name, seconds):
    function = getattr(owner, name)

    def slow(*args, **kwargs):
        time.sleep(seconds)
        return function(*args, **kwargs)

    return mock.patch.object(owner, name, slow)


def with_slow_disks(keys, everywhere):
    with contextlib.ExitStack() as stack:
        assert main(["train", *flags(**keys | {"ddp_timeout": 200, "output_dir": f"{keys['output_dir']}-warm"})]) == 0
        set_timeout(dist.group.WORLD, datetime.timedelta(seconds=TIMEOUT))
        places = [(RunFolder, "finish")]
        if everywhere:
            places += [(loop, "training_data"), (checkpoint_format, "write_tensors"), (atomic, "remove_leftovers")]
            places += [(engine, "_load") for engine in (DdpEngine, FsdpEngine, ZeroEngine)]
        for place in places if dist.get_rank() == 0 else ():
            stack.enter_context(delayed(*place, TIMEOUT + 1))
        assert main(["train", *flags(**keys)]) == 0
    assert not (keys["output_dir"] / "UNFINISHED").exists()  # no rank returns before the first has finished


@pytest.mark.parametrize(
    ("engine", "everywhere"),
    [("ddp", False), *(pytest.param(name, True, marks=pytest.mark.slow) for name in ("ddp", "fsdp", "zero3"))],
)
def test_ranks_wait_for_a_slow_disk(keys, engine, everywhere):
    on_ranks(2, with_slow_disks, keys | {"engine": engine}, everywhere)


def with_a_rank_that_hangs(keys):
    with delayed(Engine, "_accumulate", 100 * dist.get_rank()):
        loop.train(load_recipe(None, {name: str(value) for name, value in keys.items()}))


@pytest.mark.parametrize(
    "changes",
    [{}, *(pytest.param(c, marks=pytest.mark.slow) for c in ({"engine": "zero3"}, {"sequence_parallel_size": 2}))],
)
def test_a_rank_that_hangs_in_a_step_ends_the_job(keys, changes):
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=r"waited 1 s .* raise ddp_timeout"):
        on_ranks(2, with_a_rank_that_hangs, keys | changes | {"ddp_timeout": 1})


def subgroups_timeout():
    group = Groups.create(2, kv_heads=2).sequence.handle
    assert group._get_backend(torch.device("cpu")).options._timeout == datetime.timedelta(seconds=200)


def test_sequence_parallel_groups_take_the_time_out_of_the_users_own_group():
    on_ranks(2, subgroups_timeout)


def nccls_timeout(_, folder):
    minute = datetime.timedelta(minutes=1)
    dist.init_process_group("nccl", f"file://{folder}/store", minute, world_size=1, rank=0)
    assert get_timeout() == minute
    set_timeout(dist.group.WORLD, 2 * minute)
    assert get_timeout() == 2 * minute
    dist.destroy_process_group()


@pytest.mark.gpu
def test_nccl_takes_a_new_time_out(tmp_path):
    in_processes(1, nccls_timeout, tmp_path)
