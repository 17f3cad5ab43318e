"""Running a test's function on several gloo ranks."""

import datetime
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing

# Ranks fork from one server that has already imported the libraries, which takes longer than any test here.
torch.multiprocessing.set_forkserver_preload(["longctx.hf.patch", "peft", "tests.hf.models"])


def on_ranks(count, function, *args):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_rank, (count, folder, function, args), count, start_method="forkserver")


def _rank(rank, count, folder, function, args):
    from longctx_kernels import runtime

    runtime.INTERPRETED = False
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, count, rank)
    function(*args)
    dist.barrier()
    dist.destroy_process_group()
