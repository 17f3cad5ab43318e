"""The settings that each of transformers' learning-rate schedules takes, checked without importing transformers."""

import math
from collections.abc import Iterator

from longctx.config.groups import OptimizerKeys

SCHEDULE_KWARGS = {
    "linear": (),
    "cosine": ("num_cycles",),
    "constant": (),
    "constant_with_warmup": (),
    "cosine_with_min_lr": ("num_cycles", "min_lr", "min_lr_rate"),
    "cosine_warmup_with_min_lr": ("num_cycles", "min_lr", "min_lr_rate", "warmup_lr_rate"),
    "cosine_with_restarts": ("num_cycles",),
    "polynomial": ("lr_end", "power"),
    "inverse_sqrt": ("timescale",),
    "warmup_stable_decay": (
        "num_decay_steps", "num_stable_steps", "warmup_type", "decay_type", "min_lr_ratio", "num_cycles",
    ),
}  # fmt: skip
_SHAPES = ("linear", "cosine", "1-sqrt")


def schedule_problems(keys: OptimizerKeys) -> Iterator[str]:
    """Yield what is wrong with the schedule, its settings and its warmup."""
    schedule, settings = keys.lr_scheduler_type, keys.lr_scheduler_kwargs or {}
    taken = SCHEDULE_KWARGS[schedule]
    for name, value in settings.items():
        if name not in taken:
            others = [other for other, names in SCHEDULE_KWARGS.items() if name in names]
            advice = f"use {others[0]}" if others else f"it takes {', '.join(taken) or 'none'}"
            yield f"lr_scheduler_kwargs: lr_scheduler_type {schedule} has no setting {name!r}; {advice}"
        elif name.endswith("_type") and value not in _SHAPES:
            yield f"lr_scheduler_kwargs: {name} takes {', '.join(_SHAPES)}, not {value!r}"
        elif not name.endswith("_type") and (isinstance(value, str) or not 0 <= value < math.inf):
            yield f"lr_scheduler_kwargs: {name} takes a number of at least 0, not {value!r}"
    if "min_lr" in taken and ("min_lr" in settings) == ("min_lr_rate" in settings):
        yield f"lr_scheduler_type {schedule} needs one of min_lr and min_lr_rate in lr_scheduler_kwargs"
    if "num_decay_steps" in taken and "num_decay_steps" not in settings:
        yield f"lr_scheduler_type {schedule} needs num_decay_steps in lr_scheduler_kwargs"
    if keys.warmup_steps and keys.warmup_ratio:
        yield "warmup_steps and warmup_ratio both give the warmup; remove one"
    if (keys.warmup_steps or keys.warmup_ratio) and schedule == "constant":
        yield "lr_scheduler_type constant has no warmup; use constant_with_warmup, or warmup_steps 0"
