"""Running a function of single tokens on a few tiles of a sequence in turn, so that one tile's values exist at a time.

Each tile is an ordinary checkpoint in one graph. Autograd then sums a weight's gradient over the tiles before any
engine's hook sees it.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def tiled(function: Callable[..., Tensor], x: Tensor, tiles: int, *others: Tensor) -> Tensor:
    """Return `function(x, *others)`, computed a tile of tokens at a time. Tokens are each input's last dim but one.

    There are always `tiles` calls, even on empty tiles, since under ZeRO-3 all ranks must call a module equally often.
    """
    if not x.requires_grad:
        x = x.detach().requires_grad_()
    inputs = _SavedFirst.apply(x, *others)
    saved, outputs = inputs[0].grad_fn, []
    sizes = [len(part) for part in torch.empty(x.shape[-2], device="meta").tensor_split(tiles)]

    def fetch(place: _Place | Tensor) -> Tensor:
        return place if isinstance(place, Tensor) else _saved_inputs(saved)[place.input].split(sizes, -2)[place.tile]

    for number, parts in enumerate(zip(*(tensor.split(sizes, -2) for tensor in inputs), strict=True)):
        with torch.autograd.graph.saved_tensors_hooks(_placing(number, list(map(weakref.ref, parts))), fetch):
            outputs.append(checkpoint(function, *parts, use_reentrant=False))
    return torch.cat(outputs, -2)


class _Place(NamedTuple):
    """What a tile's checkpoint saves instead of its part of an input."""

    input: int
    tile: int


def _placing(tile: int, parts: list[weakref.ref[Tensor]]) -> Callable[[Tensor], _Place | Tensor]:
    return lambda tensor: next((_Place(i, tile) for i, part in enumerate(parts) if part() is tensor), tensor)


def _saved_inputs(ctx: Any) -> tuple[Tensor, ...]:
    if ctx.unpacked is None:  # a checkpoint hands each tensor out only once
        ctx.unpacked = ctx.saved_tensors
    return ctx.unpacked


class _SavedFirst(torch.autograd.Function):
    """Saves the inputs for all tiles. The layer's own recompute stops at the last save, and so runs none of them."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs)
        ctx.unpacked = None
        views = tuple(tensor.view_as(tensor) for tensor in inputs)
        ctx.mark_non_differentiable(*(view for view, x in zip(views, inputs, strict=True) if not x.requires_grad))
        return views

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.unpacked = None
        return tuple(g if wanted else None for g, wanted in zip(gradients, ctx.needs_input_grad, strict=True))
