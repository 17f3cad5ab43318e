"""Deciding after each step whether to save a checkpoint, and whether to stop early."""

import time
from typing import NamedTuple, get_args

from longctx.config import Recipe
from longctx.training.runtime.distributed import DistributedContext
from longctx.training.runtime.hooks import ProcessHooks, StopReason

_SECONDS_BETWEEN_SAVES = 1800
_REASONS: tuple[StopReason, ...] = get_args(StopReason)  # of several at once, the first is reported


class StepDecision(NamedTuple):
    save: bool
    stop_reason: StopReason | None  # None to take the next step


class SaveAndStopPolicy:
    """Applies `save_steps`, `max_runtime` and the stop requests of the process. `max_runtime` counts from now."""

    def __init__(self, recipe: Recipe, hooks: ProcessHooks) -> None:
        self._recipe, self._hooks = recipe, hooks
        self._started = self._last_saved = time.monotonic()

    def on_train_begin(self) -> None:
        self._hooks.on_train_begin()
        self._last_saved = time.monotonic()

    def after_step(self, step: int, distributed: DistributedContext) -> StepDecision:
        """Return the same decision on every rank, though a signal may reach only one of them, and clocks differ."""
        now, every, limit = time.monotonic(), self._recipe.save_steps, self._recipe.max_runtime
        requests = self._hooks.stop_requests()
        if limit is not None and now - self._started >= limit:
            requests = requests | {"max_runtime"}
        due = now - self._last_saved >= _SECONDS_BETWEEN_SAVES if every is None else every > 0 and step % every == 0
        due, *requested = distributed.on_any_rank([due, *(reason in requests for reason in _REASONS)])
        stop_reason = _REASONS[requested.index(True)] if any(requested) else None
        if save := due or stop_reason is not None:
            self._last_saved = now
        return StepDecision(save, stop_reason)
