"""Finding the documents of a batch that begin alike, and laying them out so that what they share is there once."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longctx.hf.batch.ordered.segments import ranges

SHORTEST_PREFIX = 8  # tokens
LEAST_SAVED = 0.1  # of a batch's tokens. Below that, the second mask and the copies could cost more than they save


class SharedPrefixes(NamedTuple):
    """A batch's documents as trunks and branches. Tokens are numbered from end to end, in either layout."""

    sources: Tensor  # for each token of the trunks and branches, one of the batch's that it stands for
    places: Tensor  # for each token of the batch, the one that stands for it
    begins: Tensor  # with `forks`, as in `Documents`
    forks: Tensor


def find_shared_prefixes(tokens: Tensor, lengths: Tensor) -> SharedPrefixes | None:
    """Return the layout that saves the most tokens, or None if that saves too few.

    `tokens` has a row of integers for each token, on the host. Two tokens are alike if their rows are.
    """
    starts = lengths.cumsum(0) - lengths
    documents = np.split(tokens.contiguous().numpy(), starts[1:].tolist())
    groups = _best_groups(documents)
    if sum(fork for group in groups for _, fork in group) < LEAST_SAVED * len(tokens):
        return None

    order, forks = torch.tensor([member for group in groups for member in group]).T
    own = lengths[order] - forks  # none, where a document is only the start of its trunk
    own_starts = own.cumsum(0) - own
    sources = ranges(starts[order] + forks, own)
    places = torch.empty(len(tokens), dtype=torch.int64).index_copy(0, sources, torch.arange(len(sources)))
    places[ranges(starts[order], forks)] = ranges(own_starts.where(forks == 0, 0).cummax(0).values, forks)
    begins = torch.zeros_like(sources, dtype=torch.bool).index_fill(0, own_starts[own > 0], True)
    return SharedPrefixes(sources, places, begins, torch.zeros_like(sources).masked_scatter(begins, forks[own > 0]))


class _Cluster(NamedTuple):
    """Neighbours in the sorted order, from `first` to `last`."""

    first: int
    last: int
    trunk: int  # the best for all of them to branch off
    saved_by_trunk: int
    saved: int  # by the best division into groups
    halves: tuple[_Cluster, _Cluster] | None = None  # if that is better than one group


def _best_groups(documents: list[np.ndarray]) -> list[list[tuple[int, int]]]:
    """Return groups of (document, tokens shared with the trunk), each led by its trunk.

    Branches do not nest, so a system prompt that all share must not keep the answers to one question from sharing that.
    """
    order = sorted(range(len(documents)), key=lambda index: documents[index].tobytes())
    shared = [_common_length(documents[a], documents[b]) for a, b in itertools.pairwise(order)]
    by_edge = {index: _Cluster(index, index, index, 0, 0) for index in range(len(order))}  # by their first and last
    for gap in sorted(range(len(shared)), key=lambda gap: -shared[gap]):
        left, right = by_edge[gap], by_edge[gap + 1]
        by_trunk, trunk = max(
            (one.saved_by_trunk + shared[gap] * (other.last - other.first + 1), one.trunk)
            for one, other in ((left, right), (right, left))
        )
        apart = left.saved + right.saved
        halves = (left, right) if apart >= by_trunk or not shared[gap] else None
        joined = _Cluster(left.first, right.last, trunk, by_trunk, apart if halves else by_trunk, halves)
        by_edge[left.first] = by_edge[right.last] = joined

    groups, pending = [], [by_edge[0]]
    while pending:
        first, last, trunk, _, _, halves = pending.pop()
        if halves:
            pending += halves
            continue
        before = zip(order[first:trunk][::-1], itertools.accumulate(shared[first:trunk][::-1], min), strict=True)
        after = zip(order[trunk + 1 : last + 1], itertools.accumulate(shared[trunk:last], min), strict=True)
        groups.append([(order[trunk], 0), *before, *after])
    return groups


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    if length < SHORTEST_PREFIX or (a[:SHORTEST_PREFIX] != b[:SHORTEST_PREFIX]).any():
        return 0
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) // a.shape[1] if len(differing) else length
