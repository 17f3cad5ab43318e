"""When to save, and when to stop early. A signal only sets a flag, so it cannot interrupt a checkpoint."""

import contextlib
import signal
import threading
import time
from typing import NamedTuple

from longctx.config import Recipe
from longctx.train.world import World

_SECONDS_BETWEEN_SAVES = 1800


class Verdict(NamedTuple):
    save: bool
    stop: bool
    terminated: bool


class Signals(contextlib.ExitStack):
    """Notes the signals that it is told to catch, until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.received: set[int] = set()

    def catch(self, name: str) -> None:
        number = getattr(signal, name, None)  # Windows has no SIGUSR1
        if number is not None and threading.current_thread() is threading.main_thread():
            former = signal.signal(number, lambda caught, _: self.received.add(caught))
            self.callback(signal.signal, number, former)


class Stopper(Signals):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self._recipe = recipe
        self._started = self._saved = time.monotonic()
        self.catch("SIGUSR1")

    def training_begins(self) -> None:
        """Until now there was nothing to save, and SIGTERM ended the process at once."""
        self.catch("SIGTERM")
        self._saved = time.monotonic()

    def after(self, step: int, world: World) -> Verdict:
        """The same on all ranks, though a signal may reach only one, and their clocks differ."""
        now, every, limit = time.monotonic(), self._recipe.save_steps, self._recipe.max_runtime
        stop = bool(self.received) or (limit is not None and now - self._started >= limit)
        due = now - self._saved >= _SECONDS_BETWEEN_SAVES if every is None else every > 0 and step % every == 0
        verdict = Verdict(*world.on_any_rank([due or stop, stop, signal.SIGTERM in self.received]))
        if verdict.save:
            self._saved = now
        return verdict
