"""Ulysses: ranks trade their part of the tokens with all heads for all the tokens with their part of the heads."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from longctx.parallel.groups import Group


def split_heads(x: Tensor, group: Group) -> Tensor:
    """Trade this rank's [tokens, heads, dim] for [size * tokens, heads / size, dim]."""
    if group.size == 1:
        return x
    return _AllToAll.apply(x.unflatten(1, (group.size, -1)).transpose(0, 1), group).flatten(0, 1)


def split_tokens(x: Tensor, group: Group) -> Tensor:
    """Undo `split_heads`."""
    if group.size == 1:
        return x
    return _AllToAll.apply(x.unflatten(0, (group.size, -1)), group).transpose(0, 1).flatten(1, 2)


class _AllToAll(torch.autograd.Function):
    """Sends x[i] to rank i. It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        received = x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=group.handle)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None
