"""Joining sequences that begin alike into one document, in which their common start lies once."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from longctx.data.documents.document import Document
from longctx_kernels.layers.cross_entropy import IGNORE


class Branch(NamedTuple):
    position: int  # of its first token
    input_ids: np.ndarray
    labels: np.ndarray


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """Return the number of tokens with which two sequences both begin."""
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


def branch_off(trunk_ids: np.ndarray, shared: int, input_ids: np.ndarray, labels: np.ndarray) -> Branch:
    """Return the branch of a sequence that is the trunk's first `shared` tokens, and then `input_ids`."""
    if shared and labels[0] != IGNORE:
        # A token has one target, so the branch repeats the last shared token to predict its own first.
        return Branch(shared - 1, np.insert(input_ids, 0, trunk_ids[shared - 1]), np.insert(labels, 0, IGNORE))
    return Branch(shared, input_ids, np.concatenate([[IGNORE], labels[1:]]))


def joined(trunk_ids: np.ndarray, trunk_labels: np.ndarray, branches: Sequence[Branch]) -> Document:
    """Return the document of a trunk and its branches."""
    branches = sorted(branches, key=lambda branch: (branch.position == 0, branch.position))
    ids = [trunk_ids, *(branch.input_ids for branch in branches)]
    labels = [trunk_labels, *(branch.labels for branch in branches)]
    starts = np.cumsum([len(part) for part in ids])[:-1]
    forks = np.array([branch.position for branch in branches], np.int64)
    return Document(np.concatenate(ids), np.concatenate(labels), np.stack([starts, forks], axis=1))


def merged(trunk: Document, others: Iterable[tuple[int, Document]]) -> Document:
    """Return one document that trains all that `trunk` and the `others` do. None of them may share a target.

    Each of the others comes with a number of the trunk's tokens that go before it.
    """
    assert trunk.labels is not None
    labels, branches = trunk.labels.copy(), []
    for offset, (own_ids, own_labels, _) in others:
        assert own_labels is not None
        shared = common_length(trunk.input_ids[offset:], own_ids)
        np.copyto(labels[offset : offset + shared], own_labels[:shared], where=own_labels[:shared] != IGNORE)
        if (own_labels[shared:] != IGNORE).any():
            branches.append(branch_off(trunk.input_ids, offset + shared, own_ids[shared:], own_labels[shared:]))
    return joined(trunk.input_ids, labels, branches)


def unshared(document: Document) -> Document:
    """Return a document in which each branch has its own copy of the tokens that it sees."""
    ids, labels, branches = document
    assert labels is not None
    edges = [*branches[:, 0], len(ids)]
    copies = [
        Branch(
            0,
            np.concatenate([ids[:fork], ids[start:end]]),
            np.pad(labels[start:end], (fork, 0), constant_values=IGNORE),
        )
        for start, end, fork in zip(edges, edges[1:], branches[:, 1], strict=False)
    ]
    return joined(ids[: edges[0]], labels[: edges[0]], copies)


def apart(document: Document) -> list[Document]:
    """Return a document's trunk with its branches, and then each branch that sees nothing of it as a document."""
    ids, labels, branches = document
    sees_trunk = branches[:, 1] > 0
    if labels is None or sees_trunk.all():
        return [document]
    cuts = branches[~sees_trunk, 0]
    trunk, *others = map(Document, np.split(ids, cuts), np.split(labels, cuts))
    return [trunk._replace(branches=branches[sees_trunk]), *others]


def truncated(document: Document, max_length: int) -> Document:
    """Return a document's first `max_length` tokens, where a branch counts as coming at its fork."""
    ids, labels, branches = document
    if not len(branches) or len(ids) <= max_length:
        return Document(ids[:max_length], None if labels is None else labels[:max_length], branches)
    assert labels is not None
    starts, forks = branches.T
    of_branches = np.repeat(np.where(forks > 0, forks - 0.5, np.inf), np.diff(starts, append=len(ids)))
    kept = np.sort(np.argsort(np.concatenate([np.arange(starts[0]), of_branches]), kind="stable")[:max_length])
    is_left = np.isin(starts, kept)
    return Document(ids[kept], labels[kept], np.stack([np.searchsorted(kept, starts[is_left]), forks[is_left]], axis=1))
