"""`longctx train`: run a recipe or resume it, and save a checkpoint before a signal ends the process."""

import os
import signal

from longctx.commands.environment import LAUNCHER_PID
from longctx.commands.invocation import Invocation
from longctx.commands.launch import RankHooks, run_on_ranks
from longctx.commands.signals import SignalCatcher
from longctx.config import Recipe
from longctx.training.runtime.hooks import StopReason


def run(invocation: Invocation) -> int:
    return run_on_ranks(invocation, _train, saves_on_signal=True)


def _train(recipe: Recipe) -> int:
    from longctx.training.loop import train

    with SignalCatcher() as signals:
        signals.catch("SIGUSR1")
        result = train(recipe, _StopOnSignal(signals))
    return _exit_status(result.stop_reason)


class _StopOnSignal(RankHooks):
    """Turns signals into requests to save and stop."""

    def __init__(self, signals: SignalCatcher) -> None:
        self._signals = signals

    def on_train_begin(self) -> None:
        """Start catching the terminating signals. Until now there was nothing to save, and they ended the process."""
        launched = LAUNCHER_PID in os.environ
        if launched:  # our launcher repeats SIGTERM until we have exited, so it must stay harmless after the run too
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._signals.catch_terminating(announce=not launched and os.environ.get("LOCAL_RANK", "0") == "0")

    def stop_requests(self) -> set[str]:
        return {signal.Signals(number).name for number in self._signals.received.copy()}


def _exit_status(stop_reason: StopReason | None) -> int:
    # Our launcher gives the status itself, and its torchrun would report any but 0 as a crash.
    if stop_reason is None or stop_reason in ("SIGUSR1", "max_runtime") or LAUNCHER_PID in os.environ:
        return 0
    return 128 + signal.Signals[stop_reason]
