"""The host's view of a batch: its trunks and branches, and the slots in which their tokens lie."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from longctx.hf.batch.documents import Documents
from longctx.parallel.exchange import Exchange
from longctx.parallel.groups import Group
from longctx.parallel.sequence import ShardedSequence
from longctx.parallel.ulysses import HeadSplit


@dataclass(frozen=True, eq=False)
class Segments:
    """A batch's real tokens, numbered from end to end, as trunks that are each followed by their branches.

    A document is a trunk without branches. All tensors are on the host.
    """

    lengths: Tensor
    forks: Tensor  # how many of its trunk's tokens a branch continues; 0 for a trunk
    slots: Tensor  # of each token. Slots are numbered across the group's ranks in order; the others hold padding
    held: int  # slots on each rank
    group: Group
    device: torch.device

    @staticmethod
    def of(documents: Documents, sequence: ShardedSequence | None = None) -> Segments:
        """Return the segments of a batch, or of the whole one that `sequence` shards. Waits for the device."""
        on_host = documents.to(torch.device("cpu"))
        slots = on_host.real.flatten().nonzero()[:, 0]
        starts = on_host.begins.flatten()[slots].nonzero()[:, 0]
        lengths = starts.diff(append=torch.tensor([len(slots)]))
        forks = torch.zeros_like(lengths) if on_host.forks is None else on_host.forks.flatten()[slots[starts]]
        held, group = documents.real.numel(), Group(0, 1)
        if sequence is not None:
            slots, held, group = sequence.slots().cpu(), sequence.held, sequence.groups.sequence
        segments = Segments(lengths, forks, slots, held, group, documents.real.device)
        if ((forks < 0) | (forks > lengths[segments.trunks])).any():
            raise ValueError("a branch must follow its trunk, and begin at a position from 1 to that trunk's length")
        return segments

    @cached_property
    def starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def trunks(self) -> Tensor:
        """The trunk of each segment, which for a trunk is itself."""
        return torch.arange(len(self.forks)).where(self.forks == 0, 0).cummax(0).values

    @cached_property
    def has_branches(self) -> bool:
        return bool(self.forks.any())

    @cached_property
    def tokens_by_slot(self) -> Tensor:
        """The token in each slot, or -1 for padding."""
        return torch.full((self.held * self.group.size,), -1).index_copy(0, self.slots, torch.arange(len(self.slots)))

    @cached_property
    def lengths_in_order(self) -> list[int]:
        """The lengths as `in_order` lays the segments out: any padding comes last, as one more."""
        padding = len(self.tokens_by_slot) - len(self.slots)
        return self.lengths.tolist() + ([padding] if padding else [])

    def ordered(self) -> Segments:
        """Return the segments as they lie in the tensors that `in_order` hands out."""
        slots, held = torch.arange(len(self.slots)), len(self.tokens_by_slot)
        return Segments(self.lengths, self.forks, slots, held, Group(0, 1), self.device)

    def path(self, segment: int) -> Tensor:
        """Return the tokens of a segment as a document of its own: for a branch, after those that it continues."""
        before = self.starts[self.trunks[segment]] + torch.arange(int(self.forks[segment]))
        return torch.cat([before, self.starts[segment] + torch.arange(int(self.lengths[segment]))])

    def fetch(self, tokens: Sequence[Tensor]) -> Exchange:
        """Return what gives each rank these tokens' rows of a tensor of [held, ...], and zeros for -1."""
        slots = torch.cat([self.slots, torch.tensor([-1])])
        return Exchange([slots[wanted] for wanted in tokens], [self.held] * self.group.size, self.group, self.device)

    def in_order(
        self, mix: Callable[..., Tensor], heads: int, by_token: Sequence[Tensor], by_head: Sequence[Tensor | None] = ()
    ) -> Tensor:
        """Return `mix(*by_token, *by_head)`, which gets all the batch's tokens in order, for this rank's heads.

        `by_token` and the result are [held, heads, ...]. An input may have fewer heads, which each serve several.
        """
        split, order = HeadSplit(heads, self.group), self._order
        own = (None if tensor is None else split.own(tensor) for tensor in by_head)
        return split.join(order.undo(mix(*(order(split.split(x)) for x in by_token), *own)))

    @cached_property
    def _order(self) -> Permutation:
        return Permutation(torch.cat([self.slots, (self.tokens_by_slot < 0).nonzero()[:, 0]]), self.device)


class Permutation:
    """Puts a tensor's rows in another order. Its backward is a gather too, where indexing's would be a sum."""

    def __init__(self, order: Tensor, device: torch.device) -> None:
        numbers = torch.arange(len(order))
        self._is_identity = torch.equal(order, numbers)
        self._order, self._inverse = order.to(device), numbers.index_copy(0, order, numbers).to(device)

    def __call__(self, x: Tensor) -> Tensor:
        return x if self._is_identity else _Permute.apply(x, self._order, self._inverse)

    def undo(self, x: Tensor) -> Tensor:
        return x if self._is_identity else _Permute.apply(x, self._inverse, self._order)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(0, order.to(x.device))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.inverse.to(gradient.device)), None, None


def ranges(starts: Tensor, lengths: Tensor) -> Tensor:
    """Return the numbers from each start on, as many as its length, end to end."""
    return torch.arange(int(lengths.sum())) + (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
