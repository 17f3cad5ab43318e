"""Running a command on each rank of a run, and starting those ranks if no launcher has."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from longctx.commands.environment import LAUNCHER_PID, rank_environment
from longctx.commands.invocation import Invocation
from longctx.commands.signals import SignalCatcher
from longctx.config import Recipe
from longctx.errors import UserError
from longctx.training.run_folder import UNFINISHED
from longctx.training.runtime.distributed import FAILURE_GRACE_SECONDS
from longctx.training.runtime.hooks import ProcessHooks
from longctx.training.runtime.settings import resolve_recipe

_POLL_SECONDS = 0.5


class RankHooks(ProcessHooks):
    """Ends this process when another rank fails."""

    def on_peer_failure(self, message: str) -> None:
        print(f"longctx: error: {message}", file=sys.stderr, flush=True)
        # Launchers kill all ranks at the first exit and blame that one, so let the failed rank exit first.
        time.sleep(2 * FAILURE_GRACE_SECONDS)
        os._exit(1)


def run_on_ranks(invocation: Invocation, work: Callable[[Recipe], int], *, saves_on_signal: bool = False) -> int:
    """Return the exit status of `work`, which every rank calls with the resolved recipe.

    If the recipe asks for several processes and no launcher has started them, this process becomes their launcher and
    never calls `work`. So `work` imports what it needs itself, and the launcher does not wait for those imports.
    """
    if needs_launching(invocation.recipe):
        received = launch(invocation.recipe, invocation.argv, saves_on_signal=saves_on_signal)
        return next((128 + number for number in received if number.name != "SIGUSR1"), 0)
    if LAUNCHER_PID in os.environ and "WORLD_SIZE" in os.environ:
        threading.Thread(target=_exit_with_launcher, args=(int(os.environ[LAUNCHER_PID]),), daemon=True).start()
    recipe = resolve_recipe(invocation.recipe)
    with rank_environment(recipe):
        return work(recipe)


def needs_launching(recipe: Recipe) -> bool:
    """Return whether this process is to start the run's processes, rather than be one of them."""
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


def launch(recipe: Recipe, argv: list[str], *, saves_on_signal: bool) -> set[signal.Signals]:
    """Run a command under torchrun, which stops every process as soon as one fails.

    Return the signal that has cut it short, if one has.
    """
    processes, gpus = recipe.num_processes or 1, torch.cuda.device_count()
    if 0 < gpus < processes:
        raise UserError(f"num_processes is {processes}, but each needs a GPU of its own, and this machine has {gpus}")
    if processes % recipe.sequence_parallel_size:
        raise UserError(f"sequence_parallel_size {recipe.sequence_parallel_size} must divide num_processes {processes}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // processes, 1))}
    environment = threads | os.environ | {LAUNCHER_PID: str(os.getpid())}
    command = [*torchrun, "-m", "--", "longctx", *argv]
    with SignalCatcher() as signals:
        signals.catch("SIGUSR1")
        signals.catch_terminating(announce=saves_on_signal)
        # In a session of its own, Ctrl-C and a hang-up do not reach torchrun, which would give the workers only 30 s.
        with subprocess.Popen(command, env=environment, preexec_fn=_ignore_sigusr1, start_new_session=True) as agent:
            try:
                _forward_signals(signals, agent)
            except KeyboardInterrupt:  # the second Ctrl-C
                _signal_workers(agent, signal.SIGKILL)
                agent.kill()
                raise
    is_unfinished = (Path(recipe.output_dir).expanduser() / UNFINISHED).exists()
    if signals.terminating_signal and (agent.returncode or is_unfinished):
        return {signal.Signals(signals.terminating_signal)}
    if agent.returncode:
        raise UserError("a process failed; its message is above")
    return set(map(signal.Signals, signals.received)) if is_unfinished else set()


def _forward_signals(signals: SignalCatcher, agent: subprocess.Popen[bytes]) -> None:
    """Send the workers what this process has received, until torchrun exits.

    It is sent again and again, as they may still be starting. So Ctrl-C goes as SIGTERM: a second one would end them.
    """
    while agent.poll() is None:
        if signals.received:
            _signal_workers(agent, signal.SIGTERM if signals.terminating_signal else signal.SIGUSR1)
        time.sleep(_POLL_SECONDS)


def _signal_workers(agent: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for worker in psutil.Process(agent.pid).children():
            worker.send_signal(number)


def _ignore_sigusr1() -> None:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)


def _exit_with_launcher(pid: int) -> None:
    """Exit when the launcher has gone. Workers that outlived it would keep its GPUs and its output_dir."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    os._exit(1)
