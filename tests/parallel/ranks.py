"""Running a test's function on several gloo ranks."""

import datetime
import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing

torch.multiprocessing.set_forkserver_preload(["tests.parallel.preloaded"])


def on_ranks(count, function, *args, gpu=False):
    """With `gpu`, the ranks share the first one."""
    with tempfile.TemporaryDirectory() as folder:
        in_processes(count, _rank, count, folder, gpu, function, args)


def in_processes(count, function, *args):
    method = "spawn" if torch.cuda.is_available() else "forkserver"  # CUDA does not survive a fork
    torch.multiprocessing.start_processes(function, args, count, start_method=method)


def _rank(rank, count, folder, gpu, function, args):
    from longctx_kernels import runtime

    runtime.INTERPRETED = False
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1")
    os.environ.update({"LOCAL_RANK": "0"} if gpu else {"LOCAL_RANK": str(rank), "CUDA_VISIBLE_DEVICES": ""})
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, count, rank)
    function(*args)
    dist.barrier()
    dist.destroy_process_group()
