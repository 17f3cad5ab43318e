"""Running a function of single tokens on a few tiles of a sequence in turn, so that one tile's values exist at a time.

Each tile is an ordinary checkpoint in one graph. Autograd then sums a weight's gradient over the tiles before any
engine's hook sees it.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def tiled(function: Callable[[Tensor], Tensor], x: Tensor, tiles: int) -> Tensor:
    """Return `function(x)`, computed a tile of tokens at a time.

    There are always `tiles` calls, even on empty tiles, since under ZeRO-3 all ranks must call a module equally often.
    """
    if not x.requires_grad:
        x = x.detach().requires_grad_()
    x = _SavedFirst.apply(x)
    saved, outputs = x.grad_fn, []
    sizes = [len(part) for part in torch.empty(x.shape[-2], device="meta").tensor_split(tiles)]

    def fetch(number: int | Tensor) -> Tensor:
        return number if isinstance(number, Tensor) else _saved_input(saved).split(sizes, -2)[number]

    for number, tile in enumerate(x.split(sizes, -2)):
        with torch.autograd.graph.saved_tensors_hooks(_numbering(number, weakref.ref(tile)), fetch):
            outputs.append(checkpoint(function, tile, use_reentrant=False))
    return torch.cat(outputs, -2)


def _numbering(number: int, tile: weakref.ref[Tensor]) -> Callable[[Tensor], int | Tensor]:
    return lambda tensor: number if tensor is tile() else tensor


def _saved_input(ctx: Any) -> Tensor:
    if ctx.unpacked is None:  # a checkpoint hands each tensor out only once
        (ctx.unpacked,) = ctx.saved_tensors
    return ctx.unpacked


class _SavedFirst(torch.autograd.Function):
    """Saves the input for all tiles. The layer's own recompute stops at the last save, and so runs none of them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.unpacked = None
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        ctx.unpacked = None
        return gradient
