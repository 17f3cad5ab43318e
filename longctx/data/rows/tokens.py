"""Rows that are already tokenized: `input_ids`, with labels, masks and the edges of documents."""

from typing import Any

import numpy as np

from longctx.data.rows.loss_flags import looks_like_a_flag
from longctx.data.rows.types import JsonObject, TokenPair, Tokens
from longctx.data.rows.values import decoded, is_empty
from longctx.errors import UserError
from longctx_kernels.layers.cross_entropy import IGNORE

# In each of these, 1 marks a target. Where a row has several, a target needs them all, as in TRL.
TARGET_MASKS = (
    "loss_mask", "loss_masks", "loss_weight", "loss_weights", "completion_mask", "assistant_masks", "assistant_mask",
    "assistant_tokens_mask", "response_mask", "action_mask", "label_mask", "labels_mask", "target_mask", "train_mask",
)  # fmt: skip
PROMPT_LENGTHS = ("prompt_length", "prompt_len")
_HARMLESS_MASKS = ("special_tokens_mask",)


def pop_tokens(row: JsonObject, completion_only: bool = True) -> Tokens:
    """Remove from a row its columns of tokens, and return the documents that they hold."""
    ids = _integers(decoded(row.pop("input_ids"), "input_ids"), "input_ids")
    for name in () if completion_only else ("completion_mask", *PROMPT_LENGTHS):
        row.pop(name, None)

    def pop(name: str, is_mask: bool = False) -> np.ndarray | None:
        if (values := decoded(row.pop(name, None), name)) is None:
            return None
        array = _mask(values, name) if is_mask else _integers(values, name)
        if len(array) != len(ids):
            raise UserError(f"{len(array)} {name} for {len(ids)} input_ids")
        return array

    labels, positions, attended = pop("labels"), pop("position_ids"), pop("attention_mask", is_mask=True)
    masks = [mask for name in TARGET_MASKS if (mask := pop(name, is_mask=True)) is not None]
    real = np.arange(len(ids)) if attended is None else np.flatnonzero(attended)
    for name in row.keys() & PROMPT_LENGTHS:
        (length,) = _integers([decoded(row.pop(name), name)], name)
        masks.append(np.isin(np.arange(len(ids)), real[max(length, 0) :]))
    if masks:
        labels = np.where(np.all(masks, axis=0), ids if labels is None else labels, IGNORE)
    for name, value in row.items():
        is_list = isinstance(value, list) or (isinstance(value, str) and value.startswith("["))
        if looks_like_a_flag(name) and is_list and not is_empty(value) and name not in _HARMLESS_MASKS:
            raise UserError(
                f"cannot tell what {name!r} says of the input_ids; if 1 marks a target, give columns: "
                f"{{loss_mask: {name}}}, or else add it to ignore_columns"
            )

    starts = np.zeros(0, np.int64) if positions is None else np.flatnonzero(positions[real] == 0)[1:]
    if positions is not None and any(
        (positions[part] != np.arange(len(part))).any() for part in np.split(real, starts)
    ):
        raise UserError("position_ids must count 0, 1, 2, ... within each document")
    if "seq_lengths" in row:
        lengths = _integers(decoded(row.pop("seq_lengths"), "seq_lengths"), "seq_lengths")
        if (lengths <= 0).any() or lengths.sum() != len(real):
            raise UserError(f"seq_lengths must be positive, and add up to the {len(real)} input_ids")
        starts = np.union1d(starts, np.cumsum(lengths)[:-1])
    return Tokens([(ids[part], None if labels is None else labels[part]) for part in np.split(real, starts)])


def pop_token_pair(row: JsonObject, columns: tuple[str, ...]) -> TokenPair:
    """Remove from a row the ids of a prompt, a chosen answer and a rejected one, and return them."""
    return TokenPair(*(_integers(decoded(row.pop(name), name), name) for name in columns))


def _integers(values: Any, name: str) -> np.ndarray:
    if not isinstance(values, list) or not all(type(value) is int and abs(value) < 2**63 for value in values):
        raise UserError(f"{name} must be a list of whole numbers")
    return np.array(values, dtype=np.int64)


def _mask(values: Any, name: str) -> np.ndarray:
    if not isinstance(values, list) or not all(value in (0, 1) for value in values):
        raise UserError(f"{name} must be a list that holds only 0 and 1, or true and false")
    return np.array(values, dtype=bool)
