"""Starting a run's processes on one machine."""

import os
import subprocess
import sys

import torch

from longctx.config import Recipe, UserError


def needs_launching(recipe: Recipe) -> bool:
    """Whether this process is to start the run's processes, rather than be one of them."""
    if launched := int(os.environ.get("WORLD_SIZE", 0)):
        if recipe.num_processes not in (None, launched):
            raise UserError(f"num_processes is {recipe.num_processes}, but the launcher started {launched}")
        return False
    for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"):
        if int(os.environ.get(name, 1)) > 1:
            raise UserError(
                f"{name} says that several copies of this command are running, and each would train alone; "
                f"start torchrun once on each machine, or unset {name} if they are separate runs"
            )
    return (recipe.num_processes or 1) > 1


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
