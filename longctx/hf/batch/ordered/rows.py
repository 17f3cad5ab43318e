"""Giving each document a row of its own, for code that knows nothing of documents."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longctx.hf.batch.ordered.segments import Segments
from longctx.parallel.exchange import Exchange


class DocumentRows(NamedTuple):
    """This rank's documents, padded on the right, in batches of similar length so that padding at most doubles them.

    A branch gets the part of its trunk that it continues in front of it.
    """

    shapes: list[tuple[int, int]]  # [rows, tokens] of each batch
    to_rows: Exchange
    to_slots: Exchange

    @staticmethod
    def dealt(segments: Segments, least_batches: int = 1) -> DocumentRows:
        """Deal the documents out among the segments' ranks, the longest first, each to the rank that has least.

        Batches of one token make up `least_batches`: a rank that never ran a module would have no gradient for it.
        """
        lengths, ranks = (segments.forks + segments.lengths).tolist(), range(segments.group.size)
        hands, loads = [list[int]() for _ in ranks], [0 for _ in ranks]
        for segment in sorted(range(len(lengths)), key=lambda segment: -lengths[segment]):
            rank = loads.index(min(loads))
            hands[rank].append(segment)
            loads[rank] += lengths[segment]

        places = torch.full((len(segments.slots) + 1,), -1)  # of each token among all ranks' rows; padding has none
        batches, filled = [list[Tensor]() for _ in ranks], 0
        for hand, own_batches in zip(hands, batches, strict=True):
            for _, alike in itertools.groupby(hand, key=lambda segment: lengths[segment].bit_length()):
                paths = {segment: segments.path(segment) for segment in alike}
                longest = max(map(len, paths.values()))
                for segment, path in paths.items():
                    own = torch.arange(int(segments.forks[segment]), len(path))
                    places[path[own]], filled = filled + own, filled + longest
                padded = torch.arange(longest)  # with the last token, which no earlier one sees
                own_batches.append(torch.stack([path[padded.clamp(max=len(path) - 1)] for path in paths.values()]))
            while len(own_batches) < least_batches:
                own_batches.append(torch.zeros(1, 1, dtype=torch.int64))
                filled += 1

        wanted = [torch.cat([batch.flatten() for batch in own_batches]) for own_batches in batches]
        returned = places[segments.tokens_by_slot].chunk(len(ranks))
        to_slots = Exchange(returned, [len(tokens) for tokens in wanted], segments.group, segments.device)
        shapes = [(len(batch), batch.shape[1]) for batch in batches[segments.group.rank]]
        return DocumentRows(shapes, segments.fetch(wanted), to_slots)

    def split(self, x: Tensor) -> list[Tensor]:
        """Return the batches of [rows, tokens, ...], given this rank's [slots, ...]."""
        parts = self.to_rows(x).split([rows * tokens for rows, tokens in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, batches: Sequence[Tensor]) -> Tensor:
        """Undo `split`, with zeros at padding."""
        return self.to_slots(torch.cat([batch.flatten(0, 1) for batch in batches]))
