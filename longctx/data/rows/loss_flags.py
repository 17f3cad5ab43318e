"""The ways in which other trainers say "do not learn this" of a row, a message or a part of one."""

import re
from typing import Any

from longctx.data.rows.types import JsonObject, Span
from longctx.data.rows.values import as_flag, as_json, is_null
from longctx.errors import UserError

# Each key, and the value with which it says "learn this".
FLAGS = dict.fromkeys(
    ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "has_loss", "compute_loss",
     "train", "training", "trainable", "learn"), True
) | {"masked": False}  # fmt: skip
_DETAILS = ("train_detail", "training_detail")  # axolotl's ranges of characters
_LIKE_A_FLAG = re.compile(r"(?<![a-z])(loss|mask|train|weight|learn|supervis|label|ignore|skip)", re.IGNORECASE)


def pop_flag(fields: JsonObject) -> bool | None:
    """Remove the flags from a message or a part, and return whether to train it; None if it has no flag."""
    verdicts = []
    for key in [key for key in fields if key.lower() in FLAGS]:
        if is_null(value := fields.pop(key)):
            continue
        if (flag := as_flag(value)) is None:
            raise UserError(f"{key} must be 0 or 1, or true or false, not {as_json(value)[:40]}")
        verdicts.append(flag == FLAGS[key.lower()])
    for key, value in fields.items():
        if key not in _DETAILS and looks_like_a_flag(key) and (as_flag(value) is not None or isinstance(value, list)):
            raise UserError(
                f"cannot tell whether {key!r} asks to train or not to; say it with weight: 0 or 1, "
                f"or add {key} to ignore_columns"
            )
    return all(verdicts) if verdicts else None


def pop_untrained_spans(fields: JsonObject) -> list[Span]:
    """Remove axolotl's `train_detail` from a message, and return the spans of its content that are not to train."""
    spans = []
    for key in _DETAILS:
        details: Any = fields.pop(key, None) or []
        try:
            spans += [(int(d["begin_offset"]), int(d["end_offset"]) + 1) for d in details if not as_flag(d["train"])]
        except (KeyError, TypeError, ValueError, OverflowError):
            raise UserError(f"{key} must be a list of objects with begin_offset, end_offset and train") from None
    return spans


def looks_like_a_flag(name: str) -> bool:
    return bool(_LIKE_A_FLAG.search(name))
