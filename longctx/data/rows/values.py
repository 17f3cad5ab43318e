"""Reading single cells, with errors that name them."""

import json
import math
from typing import Any

from longctx.data.rows.types import JsonObject
from longctx.errors import UserError


def decoded(value: Any, name: str) -> Any:
    """Return the value, or what it spells if it is text: CSV cells and OpenAI's arguments hold JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise UserError(f"{name} is text, and not valid JSON: {error}") from None
    except ValueError:
        raise UserError(f"{name} holds a number with too many digits") from None


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def as_text(value: Any, name: str) -> str:
    if type(value) is int or (type(value) is float and math.isfinite(value)):  # an answer such as 42
        return str(value)
    if not isinstance(value, str):
        raise UserError(f"{name} must be a string, not {as_json(value)[:40]}")
    return value


def as_flag(value: Any) -> bool | None:
    """Return what a boolean, a 0 or 1, or a CSV cell that spells one says; None for any other value."""
    if isinstance(value, str):
        spellings = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
        return spellings.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # as pandas leaves an empty cell


def is_empty(value: Any) -> bool:
    return is_null(value) or value in ("", "[]", [], {})


def describe_keys(fields: JsonObject) -> str:
    return ", ".join(repr(name[:40]) + " (empty)" * is_null(value) for name, value in fields.items()) or "no keys"
