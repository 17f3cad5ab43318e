"""Each target's log-probability from hidden states, a chunk of tokens at a time, so that the logits never exist whole.

Unlike a summed loss, these get their gradient only in the backward, which therefore recomputes each chunk's logits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from longctx_kernels.layers.cross_entropy import IGNORE, LogitMap, RowDeltas, _check_targets, chunk_rows
from longctx_kernels.runtime import fuses


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_map: LogitMap,
    row_deltas: RowDeltas | None = None,
) -> Tensor:
    """Return the log-probabilities [tokens] that a linear head gives `targets`, and 0 where those are IGNORE.

    Only the rows of hidden [tokens, width] that have a target go through the head. Finding them waits for the device.
    """
    _check_targets(targets, len(weight))
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    tokens, deltas = row_deltas or (None, None)
    places = (targets != IGNORE).nonzero()[:, 0]
    rows = chunk_rows(len(hidden), len(weight))
    with torch.autocast(device, enabled=False):
        found = _LinearLogProbs.apply(
            hidden[places].to(dtype), weight, bias, deltas, tokens, targets[places], logit_map, rows
        )
    return found.new_zeros(len(hidden)).index_copy(0, places, found)


def head_log_probs(
    hidden: Tensor, head: Callable[[Tensor], Tensor], vocab: int, targets: Tensor, logit_map: LogitMap
) -> Tensor:
    """Return the same for any head, such as one with an adapter."""
    _check_targets(targets, vocab)

    def of_chunk(chunk: Tensor, chunk_targets: Tensor) -> Tensor:
        return -_losses(head(chunk), chunk_targets, logit_map)

    # Rows without a target stay in: an engine may gather the head for each call, and ranks have different targets.
    rows = chunk_rows(len(hidden), vocab)
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


class _LinearLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        deltas: Tensor | None,
        tokens: Tensor,
        targets: Tensor,
        logit_map: LogitMap,
        rows: int,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, deltas, tokens, targets)
        ctx.logit_map, ctx.rows = logit_map, rows
        head = _Head(hidden.dtype, weight, bias, deltas, tokens)
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        return -torch.cat([_losses_in_place(head(chunk), wanted, logit_map, False) for chunk, wanted in chunks])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_log_probs: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, deltas, tokens, targets = ctx.saved_tensors
        inputs, exact = (hidden, weight, bias, deltas), d_log_probs.dtype
        sums = [
            torch.zeros_like(given, dtype=exact) if needed else None
            for given, needed in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        d_hidden, d_weight, d_bias, d_deltas = sums
        head = _Head(hidden.dtype, weight, bias, deltas, tokens)

        with torch.autocast(hidden.device.type, enabled=False):
            for first in range(0, len(hidden), ctx.rows):
                rows = slice(first, first + ctx.rows)
                d_logits = head(hidden[rows])
                _losses_in_place(d_logits, targets[rows], ctx.logit_map, True)
                d_logits.mul_(-d_log_probs[rows, None])
                if d_hidden is not None:
                    _add_product(d_hidden[rows], d_logits, head.weight)
                if d_hidden is not None and deltas is not None:
                    _add_product(d_hidden[rows], d_logits[:, tokens], deltas.to(hidden.dtype))
                if d_weight is not None:
                    _add_product(d_weight, d_logits.T, hidden[rows])
                if d_bias is not None:
                    d_bias += d_logits.sum(0, dtype=exact)
                if d_deltas is not None:
                    _add_product(d_deltas, d_logits[:, tokens].T, hidden[rows])
                del d_logits
        gradients = [
            None if total is None else total.to(given.dtype) for total, given in zip(sums, inputs, strict=True)
        ]
        return *gradients, None, None, None, None


class _Head:
    """A linear head whose weights are cast once, for all chunks."""

    def __init__(
        self, dtype: torch.dtype, weight: Tensor, bias: Tensor | None, deltas: Tensor | None, tokens: Tensor
    ) -> None:
        self.weight, self._bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        self._row_deltas = None if deltas is None else RowDeltas(tokens, deltas)

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = functional.linear(hidden, self.weight, self._bias)
        return logits if self._row_deltas is None else self._row_deltas.add_to(logits, hidden)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a product to a sum that is kept in float32 or wider, without rounding it to the factors' dtype."""
    if left.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


def _losses_in_place(logits: Tensor, targets: Tensor, logit_map: LogitMap, gradient: bool) -> Tensor:
    """Return each row's loss. If `gradient`, the logits are overwritten with the gradient of their own row's."""
    if fuses(logits):
        from longctx_kernels.layers.triton.cross_entropy import row_losses

        return row_losses(logits, targets, *logit_map, gradient)
    with torch.set_grad_enabled(gradient):
        leaf = logits.detach().requires_grad_(gradient)
        losses = _losses(leaf, targets, logit_map)
    if gradient:
        logits.copy_(torch.autograd.grad(losses, leaf, torch.ones_like(losses))[0])
    return losses.detach()


def _losses(logits: Tensor, targets: Tensor, logit_map: LogitMap) -> Tensor:
    logits = logit_map(logits.to(torch.promote_types(logits.dtype, torch.float32)))
    return functional.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")
