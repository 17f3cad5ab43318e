"""The language-model loss from hidden states, a chunk of tokens at a time, so that the logits never exist whole."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from longctx_kernels.runtime import fuses, require

IGNORE = -100
MAX_CHUNK_LOGITS = 2**29  # 1 GiB in 16 bits; more buys no speed


class LogitMap(NamedTuple):
    """What a model does to its head's output x: `scale * x`, or `softcap * tanh(scale * x)`."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.scale if self.softcap is None else torch.tanh(x * self.scale) * self.softcap


class RowDeltas(NamedTuple):
    """What is added to some rows of a head's weight. Training these costs far less than the weight's whole gradient."""

    tokens: Tensor  # [rows]
    deltas: Tensor  # [rows, width]

    def add_to(self, logits: Tensor, hidden: Tensor) -> Tensor:
        """Add their share to the logits of `hidden`, in place."""
        return logits.index_add_(-1, self.tokens, functional.linear(hidden, self.deltas.to(hidden.dtype)).to(logits))


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_map: LogitMap,
    row_deltas: RowDeltas | None = None,
) -> Tensor:
    """Return the summed loss of a linear head over hidden [tokens, width]. Targets of IGNORE add nothing."""
    _check_targets(targets, len(weight))
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    tokens, deltas = row_deltas or (None, None)
    with torch.autocast(device, enabled=False):
        return _LinearCrossEntropy.apply(
            hidden.to(dtype), weight, bias, deltas, tokens, targets, logit_map, torch.is_grad_enabled()
        )


def head_cross_entropy(
    hidden: Tensor, head: Callable[[Tensor], Tensor], vocab: int, targets: Tensor, logit_map: LogitMap
) -> Tensor:
    """Return the same loss for any head, such as one with an adapter. Recomputing each chunk costs one more product."""
    _check_targets(targets, vocab)

    def chunk_loss(chunk: Tensor, chunk_targets: Tensor) -> Tensor:
        return _summed_loss(head(chunk), chunk_targets, logit_map)

    losses = [
        checkpoint(chunk_loss, hidden[rows], targets[rows], use_reentrant=False) for rows in _chunks(len(hidden), vocab)
    ]
    return torch.stack(losses).sum()


class _LinearCrossEntropy(torch.autograd.Function):
    """The loss is a scalar, so its gradients are computed in the forward, while each chunk's logits are at hand."""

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
        grad: bool,
    ) -> Tensor:
        exact = torch.promote_types(hidden.dtype, torch.float32)
        wanted = [grad and needed for needed in ctx.needs_input_grad[:4]]
        d_hidden = hidden.new_empty(hidden.shape) if wanted[0] else None
        d_weight = weight.new_zeros(weight.shape, dtype=exact) if wanted[1] else None
        d_bias = weight.new_zeros(len(weight), dtype=exact) if wanted[2] else None
        d_deltas = torch.zeros_like(deltas, dtype=exact) if deltas is not None and wanted[3] else None
        ctx.dtypes = [None if t is None else t.dtype for t in (hidden, weight, bias, deltas)]
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)

        losses = []
        for rows in _chunks(len(hidden), len(weight)):
            logits = functional.linear(hidden[rows], weight, bias)
            if deltas is not None:
                RowDeltas(tokens, deltas).add_to(logits, hidden[rows])
            losses.append(_loss_leaving_gradient(logits, targets[rows], logit_map, any(wanted)))
            if d_hidden is not None:
                torch.mm(logits, weight, out=d_hidden[rows])
            if d_hidden is not None and deltas is not None:
                d_hidden[rows].addmm_(logits[:, tokens], deltas.to(hidden.dtype))
            if d_deltas is not None:
                d_deltas.addmm_(logits[:, tokens].T.to(exact), hidden[rows].to(exact))
            if d_weight is not None and logits.is_cuda and logits.dtype != exact:
                torch.addmm(d_weight, logits.T, hidden[rows], out_dtype=exact, out=d_weight)
            elif d_weight is not None:
                d_weight.addmm_(logits.T.to(exact), hidden[rows].to(exact))
            if d_bias is not None:
                d_bias += logits.sum(0, dtype=exact)
            del logits
        ctx.save_for_backward(d_hidden, d_weight, d_bias, d_deltas)
        return torch.stack(losses).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        # As a 0-dim tensor the factor would be rounded to 16 bits, which biases every gradient alike.
        factor = d_loss.reshape(1)
        gradients = [
            None if saved is None else torch.mul(saved, factor, out=torch.empty_like(saved, dtype=dtype))
            for saved, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *gradients, None, None, None, None


def _loss_leaving_gradient(logits: Tensor, targets: Tensor, logit_map: LogitMap, gradient: bool) -> Tensor:
    """Return the summed loss. If `gradient`, the logits are overwritten with theirs."""
    if fuses(logits):
        from longctx_kernels.layers.triton.cross_entropy import row_losses

        return row_losses(logits, targets, *logit_map, gradient).sum()
    with torch.set_grad_enabled(gradient):
        leaf = logits.detach().requires_grad_(gradient)
        loss = _summed_loss(leaf, targets, logit_map)
    if gradient:
        logits.copy_(torch.autograd.grad(loss, leaf)[0])
    return loss.detach()


def _summed_loss(logits: Tensor, targets: Tensor, logit_map: LogitMap) -> Tensor:
    logits = logit_map(logits.to(torch.promote_types(logits.dtype, torch.float32)))
    return functional.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")


def chunk_rows(tokens: int, vocab: int) -> int:
    rows = max(min(tokens // 8, MAX_CHUNK_LOGITS // vocab), 1)
    return rows - (rows % 128 if rows > 128 else 0)


def _chunks(tokens: int, vocab: int) -> Iterator[slice]:
    rows = chunk_rows(tokens, vocab)
    return (slice(first, first + rows) for first in range(0, max(tokens, 1), rows))


def _check_targets(targets: Tensor, vocab: int) -> None:
    known = (targets == IGNORE) | ((targets >= 0) & (targets < vocab))
    require(known.all(), f"a label is neither {IGNORE} nor one of the model's {vocab} tokens")
