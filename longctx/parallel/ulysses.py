"""Ulysses: ranks trade their part of the tokens with all heads for all the tokens with their part of the heads."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from longctx.parallel.groups import Group


def split_heads(x: Tensor, group: Group) -> Tensor:
    """Trade this rank's [tokens, heads, ...] for [size * tokens, heads / size, ...]."""
    if group.size == 1:
        return x
    return all_to_all(x.unflatten(1, (group.size, -1)).transpose(0, 1), group).flatten(0, 1)


def split_tokens(x: Tensor, group: Group) -> Tensor:
    """Undo `split_heads`."""
    if group.size == 1:
        return x
    return all_to_all(x.unflatten(0, (group.size, -1)), group).transpose(0, 1).flatten(1, 2)


class HeadSplit(NamedTuple):
    """Ulysses' trade for any number of heads. Where they do not divide, the last ranks repeat the first heads."""

    heads: int
    group: Group

    def split(self, x: Tensor) -> Tensor:
        """Return all tokens of this rank's heads. If each head of `x` serves several, the rank gets those it needs."""
        count = x.shape[1]
        if count % self.group.size:
            served = self.heads // count
            step = self._each if count == 1 else math.gcd(self._each, served)
            heads = torch.arange(0, self._each * self.group.size, step, device=x.device) % self.heads
            x = x[:, heads // served]
        return split_heads(x, self.group)

    def own(self, by_head: Tensor) -> Tensor:
        """Return this rank's rows of a tensor of [heads, ...]."""
        if self.group.size == 1:
            return by_head
        return by_head[(self.group.rank * self._each + torch.arange(self._each, device=by_head.device)) % self.heads]

    def join(self, x: Tensor) -> Tensor:
        """Undo `split`."""
        return split_tokens(x, self.group)[:, : self.heads].contiguous()

    @property
    def _each(self) -> int:
        return math.ceil(self.heads / self.group.size)


def all_to_all(x: Tensor, group: Group, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
    """Send each rank in turn its count of `x`'s rows, by default equally many, and return the rows that arrive."""
    return _AllToAll.apply(x, group, sent, received)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, sent: list[int] | None, received: list[int] | None) -> Tensor:
        ctx.transposed = group, received, sent
        arriving = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
        dist.all_to_all_single(arriving, x.contiguous(), received, sent, group=group.handle)
        return arriving

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.transposed), None, None, None
