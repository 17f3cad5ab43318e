"""Declaring a key with its help text and its bounds, and checking a value against those."""

import math
from dataclasses import Field, field
from typing import Any, TypeVar

T = TypeVar("T")


def key(default: Any, meaning: str, verbs: str | None = None, **bounds: float) -> Any:
    """Return the dataclass field of a key.

    `verbs` are the commands whose help shows it, if not those of its group. The bounds are `least`, `most`, `above`
    and `below`.
    """
    metadata = {"help": meaning, "default": default, "verbs": verbs, **bounds}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def as_list(value: T | list[T] | None) -> list[T]:
    return value if isinstance(value, list) else [] if value is None else [value]


def range_problem(declared: Field[Any], value: object) -> str | None:
    """Return why a number, or one in a list, is outside its key's bounds. Return None if it is not."""
    name, bounds = declared.name, declared.metadata
    if isinstance(value, list):
        return next(filter(None, (range_problem(declared, item) for item in value)), None)
    if not isinstance(value, int | float):
        return None
    if isinstance(value, int) and abs(value) >= 2**63:
        return f"{name} is too large"
    if not math.isfinite(value):
        return f"{name} must be finite, not {value}"
    if value < bounds.get("least", -math.inf):
        return f"{name} must be at least {bounds['least']}, not {value}"
    if value > bounds.get("most", math.inf):
        return f"{name} must be at most {bounds['most']}, not {value}"
    if value <= bounds.get("above", -math.inf):
        return f"{name} must be above {bounds['above']}, not {value}"
    if value >= bounds.get("below", math.inf):
        return f"{name} must be below {bounds['below']}, not {value}"
    return None
