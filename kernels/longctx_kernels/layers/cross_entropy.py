"""The language-model loss from hidden states, a chunk of tokens at a time, so that the logits never exist whole.

It comes as a sum, or as each target's log-probability. With a linear head, only the tokens that have a target go
through the head, and finding those waits for the device once.
"""

from collections.abc import Callable, Sequence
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
    return _apply(_LinearCrossEntropy, hidden, weight, bias, targets, logit_map, row_deltas, torch.is_grad_enabled())


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_map: LogitMap,
    row_deltas: RowDeltas | None = None,
) -> Tensor:
    """Return the log-probabilities [tokens] that a linear head gives `targets`, and 0 where those are IGNORE."""
    return _apply(_LinearLogProbs, hidden, weight, bias, targets, logit_map, row_deltas)


def head_log_probs(
    hidden: Tensor, head: Callable[[Tensor], Tensor], vocab: int, targets: Tensor, logit_map: LogitMap
) -> Tensor:
    """Return the log-probabilities for any head, such as one with an adapter. The backward recomputes each chunk."""
    _check_targets(targets, vocab)

    def of_chunk(chunk: Tensor, chunk_targets: Tensor) -> Tensor:
        return -_losses(head(chunk), chunk_targets, logit_map)

    # Tokens without a target stay in: an engine may gather the head for each call, and ranks have different targets.
    rows = chunk_rows(len(hidden), vocab)
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


def head_cross_entropy(
    hidden: Tensor, head: Callable[[Tensor], Tensor], vocab: int, targets: Tensor, logit_map: LogitMap
) -> Tensor:
    """Return the summed loss for any head."""
    return -head_log_probs(hidden, head, vocab, targets, logit_map).sum()


def chunk_rows(tokens: int, vocab: int) -> int:
    rows = max(min(tokens // 8, MAX_CHUNK_LOGITS // vocab), 1)
    return rows - (rows % 128 if rows > 128 else 0)


class _Problem(NamedTuple):
    """The tensors of one call. The first four may need a gradient."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    deltas: Tensor | None
    tokens: Tensor  # of `deltas`, if there are any
    targets: Tensor
    places: Tensor  # of the tokens that have a target


def _apply(
    function: type[torch.autograd.Function],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    logit_map: LogitMap,
    row_deltas: RowDeltas | None,
    *more: object,
) -> Tensor:
    _check_targets(targets, len(weight))
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    tokens, deltas = row_deltas or (None, None)
    places = (targets != IGNORE).nonzero()[:, 0]
    return function.apply(hidden.to(dtype), weight, bias, deltas, tokens, targets, places, logit_map, *more)


class _LinearCrossEntropy(torch.autograd.Function):
    """The loss is a scalar, so its gradients are computed in the forward, while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, logit_map, is_grad_enabled = inputs
        wanted = [is_grad_enabled and needed for needed in ctx.needs_input_grad[:4]]
        losses, gradients = _run_chunks(_Problem(*tensors), logit_map, wanted)
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in tensors[:4]]
        ctx.save_for_backward(*gradients)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        # As a 0-dim tensor the factor would be rounded to 16 bits, which biases every gradient alike.
        factor = d_loss.reshape(1)
        gradients = [
            None if saved is None else torch.mul(saved, factor, out=torch.empty_like(saved, dtype=dtype))
            for saved, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *gradients, None, None, None, None, None


class _LinearLogProbs(torch.autograd.Function):
    """Each token's weight in the loss is known only in the backward, which therefore recomputes the logits."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.logit_map = inputs
        ctx.save_for_backward(*tensors)
        return -_run_chunks(_Problem(*tensors), ctx.logit_map, [False] * 4)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_log_probs: Tensor) -> tuple[Tensor | None, ...]:
        problem = _Problem(*ctx.saved_tensors)
        _, gradients = _run_chunks(problem, ctx.logit_map, ctx.needs_input_grad[:4], -d_log_probs)
        return *gradients, None, None, None, None  # autograd casts each to its input's dtype


def _run_chunks(
    problem: _Problem, logit_map: LogitMap, wanted: Sequence[bool], d_losses: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """Return each token's loss, and the `wanted` gradients of their sum, or of their sum weighted by `d_losses`."""
    hidden, weight, bias, deltas, tokens, targets, places = problem
    exact = torch.promote_types(hidden.dtype, torch.float32)
    losses = hidden.new_zeros(len(hidden), dtype=exact)
    d_hidden = hidden.new_zeros(hidden.shape) if wanted[0] else None
    d_weight = weight.new_zeros(weight.shape, dtype=exact) if wanted[1] else None
    d_bias = weight.new_zeros(len(weight), dtype=exact) if wanted[2] else None
    d_deltas = torch.zeros_like(deltas, dtype=exact) if deltas is not None and wanted[3] else None
    weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)

    with torch.autocast(hidden.device.type, enabled=False):
        for some in places.split(chunk_rows(len(hidden), len(weight))):
            rows = hidden[some]
            logits = functional.linear(rows, weight, bias)
            if deltas is not None:
                RowDeltas(tokens, deltas).add_to(logits, rows)
            losses[some] = _losses_leaving_gradient(logits, targets[some], logit_map, any(wanted))
            if d_losses is not None:
                logits.mul_(d_losses[some, None])
            if d_hidden is not None:
                d_rows = logits @ weight
                d_hidden[some] = d_rows if deltas is None else d_rows.addmm_(logits[:, tokens], deltas.to(rows.dtype))
            if d_deltas is not None:
                d_deltas.addmm_(logits[:, tokens].T.to(exact), rows.to(exact))
            if d_weight is not None and logits.is_cuda and logits.dtype != exact:
                torch.addmm(d_weight, logits.T, rows, out_dtype=exact, out=d_weight)
            elif d_weight is not None:
                d_weight.addmm_(logits.T.to(exact), rows.to(exact))
            if d_bias is not None:
                d_bias += logits.sum(0, dtype=exact)
            del logits
    return losses, [d_hidden, d_weight, d_bias, d_deltas]


def _losses_leaving_gradient(logits: Tensor, targets: Tensor, logit_map: LogitMap, gradient: bool) -> Tensor:
    """Return each row's loss. If `gradient`, the logits are overwritten with the gradient of their row's."""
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


def _check_targets(targets: Tensor, vocab: int) -> None:
    known = (targets == IGNORE) | ((targets >= 0) & (targets < vocab))
    require(known.all(), f"a label is neither {IGNORE} nor one of the model's {vocab} tokens")
