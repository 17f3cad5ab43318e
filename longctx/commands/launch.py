"""Starting a run's processes on one machine."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import torch

from longctx.config import Recipe
from longctx.errors import UserError
from longctx.training.run_folder import UNFINISHED
from longctx.training.runtime.stopping import LAUNCHER, Signals

_POLL_SECONDS = 0.5


def needs_launching(recipe: Recipe) -> bool:
    """Return whether this process is to start the run's processes, rather than be one of them."""
    if launched := int(os.environ.get("WORLD_SIZE", 0)):
        if recipe.num_processes not in (None, launched):
            raise UserError(f"num_processes is {recipe.num_processes}, but the launcher started {launched}")
        if LAUNCHER in os.environ:
            threading.Thread(target=_end_with, args=(int(os.environ[LAUNCHER]),), daemon=True).start()
        return False
    for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"):
        if int(os.environ.get(name, 1)) > 1:
            raise UserError(
                f"{name} says that several copies of this command are running, and each would train alone; "
                f"start torchrun once on each machine, or unset {name} if they are separate runs"
            )
    return (recipe.num_processes or 1) > 1


def launch(recipe: Recipe, argv: list[str]) -> int:
    """Run the same command under torchrun, which stops every process as soon as one fails."""
    processes, gpus = recipe.num_processes or 1, torch.cuda.device_count()
    if 0 < gpus < processes:
        raise UserError(f"num_processes is {processes}, but each needs a GPU of its own, and this machine has {gpus}")
    if processes % recipe.sequence_parallel_size:
        raise UserError(f"sequence_parallel_size {recipe.sequence_parallel_size} must divide num_processes {processes}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // processes, 1))}
    environment = threads | os.environ | {LAUNCHER: str(os.getpid())}
    command = [*torchrun, "-m", "--", "longctx", *argv]
    with Signals() as signals:
        signals.catch("SIGUSR1")
        signals.catch_endings(announce="train" in argv[:1])
        # In a session of its own, Ctrl-C and a hang-up do not reach torchrun, which would give the workers only 30 s.
        with subprocess.Popen(command, env=environment, preexec_fn=_ignore_sigusr1, start_new_session=True) as agent:
            try:
                _pass_on(signals, agent)
            except KeyboardInterrupt:  # the second
                _signal_workers(agent, signal.SIGKILL)
                agent.kill()
                raise
    if signals.ending and (agent.returncode or (Path(recipe.output_dir).expanduser() / UNFINISHED).exists()):
        return 128 + signals.ending
    if agent.returncode:
        raise UserError("a process failed; its message is above")
    return 0


def _pass_on(signals: Signals, agent: subprocess.Popen[bytes]) -> None:
    """Send the workers what this process has received, until torchrun exits.

    It is sent again and again, as they may still be starting. So Ctrl-C goes as SIGTERM: a second one would end them.
    """
    while agent.poll() is None:
        if signals.received:
            _signal_workers(agent, signal.SIGTERM if signals.ending else signal.SIGUSR1)
        time.sleep(_POLL_SECONDS)


def _signal_workers(agent: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for worker in psutil.Process(agent.pid).children():
            worker.send_signal(number)


def _ignore_sigusr1() -> None:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)


def _end_with(launcher: int) -> None:
    """Exit when the launcher has gone. Workers that outlived it would go on holding its GPUs and its output_dir."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(launcher)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    os._exit(1)
