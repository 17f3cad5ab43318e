"""Starting a run's processes on one machine."""

import os
import subprocess
import sys

import torch

from longctx.config import Recipe, UserError


def launch(recipe: Recipe, argv: list[str]) -> None:
    """Run the same command under torchrun, which stops every process as soon as one fails."""
    processes, gpus = recipe.num_processes or 1, torch.cuda.device_count()
    if 0 < gpus < processes:
        raise UserError(f"num_processes is {processes}, but each needs a GPU of its own, and this machine has {gpus}")
    if processes % recipe.sequence_parallel_size:
        raise UserError(f"sequence_parallel_size {recipe.sequence_parallel_size} must divide num_processes {processes}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // processes, 1))}
    if subprocess.run([*torchrun, "-m", "--", "longctx", *argv], env=threads | os.environ).returncode:
        raise UserError("a process failed; its message is above")
