"""When one rank fails all of them end, and leaving the process group cannot hang."""

import faulthandler
import os
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from longctx.cli import main
from longctx.training.engines import Engine
from longctx.training.runtime.distributed import destroy_process_group
from tests.parallel.ranks import in_processes, on_ranks
from tests.training.runs import flags, labelled_rows, save_model, write_rows


@pytest.fixture
def base(tmp_path):
    data = write_rows(tmp_path / "d.jsonl", labelled_rows(60, 23, 41, 15, 33))
    return {"model_name_or_path": save_model(tmp_path / "model", "qwen2"), "dataset": data, "packing": False}


def leave_with_a_collective_under_way(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    time.sleep(rank / 2)
    dist.all_reduce(torch.ones(3), async_op=True)
    destroy_process_group()
    faulthandler.dump_traceback_later(20, exit=True)
    del model
    time.sleep(1)
    Path(folder, f"{rank}.done").touch()


def test_freeing_ddp_after_leaving_does_not_hang(tmp_path):
    in_processes(2, leave_with_a_collective_under_way, tmp_path)
    assert len(list(tmp_path.glob("*.done"))) == 2


def second_rank_fails(keys, folder):
    with Path(folder, f"{dist.get_rank()}.log").open("w") as log:
        os.dup2(log.fileno(), 2)
    if dist.get_rank() == 1:
        Engine._backward = mock.Mock(side_effect=OSError("the disk is full"))
    raise SystemExit(main(["train", *flags(**keys)]))


def test_when_one_rank_fails_all_exit_with_its_message(tmp_path, base):
    with pytest.raises(torch.multiprocessing.ProcessExitedException):
        on_ranks(3, second_rank_fails, base | {"max_length": 64, "output_dir": tmp_path / "run"}, tmp_path)
    assert "the disk is full" in (tmp_path / "1.log").read_text()
    assert all("rank 1 failed: the disk is full" in (tmp_path / f"{rank}.log").read_text() for rank in (0, 2))
