"""A preference pair as one document: the prompt and the chosen answer are its trunk, and the other is a branch."""

from typing import NamedTuple

import numpy as np

from longctx.data.documents.branches import branch_off, common_length, joined
from longctx.data.documents.document import EMPTY, Fitted, Status
from longctx.data.notes import Notes, remark
from longctx.data.rows import Reading
from longctx_kernels.layers.cross_entropy import IGNORE


class Side(NamedTuple):
    """The prompt and one answer."""

    input_ids: np.ndarray
    is_target: np.ndarray

    def part(self, start: int, end: int | None = None) -> "Side":
        return Side(self.input_ids[start:end], self.is_target[start:end])

    @property
    def prompt_length(self) -> int:
        return int(self.is_target.argmax()) if self.is_target.any() else len(self.is_target)

    @property
    def labels(self) -> np.ndarray:
        return np.where(self.is_target, self.input_ids, IGNORE)


def pair_document(
    chosen: Side, rejected: Side, max_length: int, truncate: bool, reading: Reading, notes: Notes
) -> Fitted:
    """Return a pair's document. To fit, its prompt loses its start, and then the answers lose their ends."""
    whole = _length(chosen, rejected, reading)
    if not _has_two_answers(chosen, rejected):
        return Fitted(EMPTY, Status.NO_TARGET, whole)
    if np.array_equal(chosen.input_ids, rejected.input_ids):
        notes[remark("pairs whose two answers are the same, which teach no preference")] += 1
    if (surplus := min(chosen.prompt_length, rejected.prompt_length) - (reading.max_prompt_length or whole)) > 0:
        notes[remark("prompts that lose their start to max_prompt_length")] += 1
        chosen, rejected = chosen.part(surplus), rejected.part(surplus)
    shorter, longer = sorted(len(side.input_ids) for side in (chosen, rejected))
    length = longer if reading.limits_each_side else _length(chosen, rejected, reading)
    if length > max_length:
        if not truncate:
            return Fitted(EMPTY, Status.TOO_LONG, length)
        room = shorter + longer - (length - max_length)  # the longer answer is cut first, and then both alike
        limit = max_length if reading.limits_each_side else max(room - shorter, room // 2)
        chosen, rejected = chosen.part(0, limit), rejected.part(0, limit)
        if not _has_two_answers(chosen, rejected):
            return Fitted(EMPTY, Status.NO_TARGET, whole)
    shared = _shared(chosen, rejected, reading)
    branch = branch_off(chosen.input_ids, shared, rejected.input_ids[shared:], rejected.labels[shared:])
    document = joined(chosen.input_ids, chosen.labels, [branch])
    dropped = whole - len(document.input_ids)
    return Fitted(document, Status.TRUNCATED if dropped else Status.KEPT, dropped)


def _shared(chosen: Side, rejected: Side, reading: Reading) -> int:
    """Return how many tokens lie once. Answers that begin alike are kept apart, since each has its own sum."""
    if not reading.shares_prefixes:
        return 0
    return min(common_length(chosen.input_ids, rejected.input_ids), chosen.prompt_length, rejected.prompt_length)


def _length(chosen: Side, rejected: Side, reading: Reading) -> int:
    shared = _shared(chosen, rejected, reading)
    repeats_a_token = shared > 0 and bool(rejected.is_target[shared : shared + 1].any())
    return len(chosen.input_ids) + len(rejected.input_ids) - shared + repeats_a_token


def _has_two_answers(chosen: Side, rejected: Side) -> bool:
    return bool(chosen.is_target[1:].any() and rejected.is_target[1:].any())
