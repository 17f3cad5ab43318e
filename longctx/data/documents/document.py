"""A document: the tokens that are packed, and that no other document sees."""

import enum
from typing import NamedTuple

import numpy as np

from longctx_kernels.layers.cross_entropy import IGNORE

NO_BRANCHES = np.zeros((0, 2), np.int64)


class Document(NamedTuple):
    """A trunk of tokens, followed by any number of branches.

    A branch whose first token has position p sees the trunk's first p tokens, and itself. Branches lie in the order of
    p, except that those with p = 0 come last: they see nothing of the trunk, so to the model they are new documents.
    """

    input_ids: np.ndarray
    labels: np.ndarray | None  # None if every token is a target; IGNORE at a branch's first token
    branches: np.ndarray = NO_BRANCHES  # [branches, 2]: the index of each one's first token, and that token's position

    @property
    def targets(self) -> int:
        """The number of targets. A document's first token is never one: nothing comes before it."""
        return len(self.input_ids[1:]) if self.labels is None else int((self.labels[1:] != IGNORE).sum())

    def positions(self) -> np.ndarray:
        """Return each token's position: the number of tokens that it sees before itself."""
        starts, forks = np.concatenate([[[0, 0]], self.branches]).T
        return np.arange(len(self.input_ids)) - np.repeat(starts - forks, np.diff(starts, append=len(self.input_ids)))


EMPTY = Document(np.zeros(0, np.int32), None)


class Status(enum.IntEnum):
    KEPT = 0
    TRUNCATED = 1
    TOO_LONG = 2
    NO_TARGET = 3


class Fitted(NamedTuple):
    """What is left of a document once it fits in max_length."""

    document: Document  # empty if nothing is kept
    status: Status
    dropped_tokens: int


def with_targets(input_ids: np.ndarray, is_target: np.ndarray) -> Document:
    return Document(input_ids, np.where(is_target, input_ids, IGNORE))
