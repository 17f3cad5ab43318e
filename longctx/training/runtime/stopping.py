"""Deciding after each step whether to save a checkpoint, and whether to stop early."""

import math
import time
from typing import NamedTuple, get_args

from longctx.config import Recipe
from longctx.config.groups import Strategy
from longctx.training.runtime.distributed import DistributedContext
from longctx.training.runtime.hooks import ProcessHooks, StopReason

_SECONDS_BETWEEN_SAVES = 1800
_REASONS: tuple[StopReason, ...] = get_args(StopReason)  # of several at once, the first is reported


class StepDecision(NamedTuple):
    save: bool
    stop_reason: StopReason | None  # None to take the next step


def steps_between(strategy: Strategy | None, steps: float | None, per_epoch: int, total: int) -> int | None:
    """Return the steps between checkpoints or evaluations: 0 for none at all, and None if the recipe does not say."""
    if strategy in ("no", "epoch"):
        return per_epoch if strategy == "epoch" else 0
    return None if steps is None else math.ceil(steps * total if steps < 1 else steps)


class SaveAndStopPolicy:
    """Applies `save_strategy`, `save_steps`, `max_runtime` (counted from now) and the stop requests of the process."""

    def __init__(self, recipe: Recipe, hooks: ProcessHooks) -> None:
        self._recipe, self._hooks = recipe, hooks
        self._started = self._last_saved = time.monotonic()
        self._save_every: int | None = None

    def on_train_begin(self, steps_per_epoch: int, last_step: int) -> None:
        self._save_every = steps_between(
            self._recipe.save_strategy, self._recipe.save_steps, steps_per_epoch, last_step
        )
        self._hooks.on_train_begin()
        self._last_saved = time.monotonic()

    def after_step(self, step: int, distributed: DistributedContext) -> StepDecision:
        """Return the same decision on every rank, though a signal may reach only one of them, and clocks differ."""
        now, every, limit = time.monotonic(), self._save_every, self._recipe.max_runtime
        requests = self._hooks.stop_requests()
        if limit is not None and now - self._started >= limit:
            requests = requests | {"max_runtime"}
        due = now - self._last_saved >= _SECONDS_BETWEEN_SAVES if every is None else every > 0 and step % every == 0
        due, *requested = distributed.on_any_rank([due, *(reason in requests for reason in _REASONS)])
        stop_reason = _REASONS[requested.index(True)] if any(requested) else None
        if save := due or stop_reason is not None:
            self._last_saved = now
        return StepDecision(save, stop_reason)
