"""Cross-entropy over a chunk of logits, which it overwrites with their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.runtime import launching_on, next_power_of_2
from longctx_kernels.tanh import tanh


def row_losses(logits: Tensor, targets: Tensor, scale: float, softcap: float | None, gradient: bool) -> Tensor:
    """Each row's loss, 0 where its target is negative. `logits` is contiguous."""
    rows, vocab = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    block = min(next_power_of_2(vocab), 8192)
    with launching_on(logits.device):
        _cross_entropy[(rows,)](
            logits, targets.contiguous(), losses, scale, softcap, vocab, block, gradient,
            num_warps=16, enable_fp_fusion=True,
        )  # fmt: skip
    return losses


@triton.jit
def _logits_and_slope(raw: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tuple:
    logits, slope = raw.to(tl.float32) * scale, scale
    if SOFTCAP is not None:
        squashed = tanh(logits)
        logits, slope = SOFTCAP * squashed, SOFTCAP * scale * (1.0 - squashed * squashed)
    return logits, slope


@triton.jit(do_not_specialize_on_alignment=["targets_ptr"])
def _cross_entropy(
    logits_ptr: tl.tensor, targets_ptr: tl.tensor, losses_ptr: tl.tensor, scale: tl.float32,
    SOFTCAP: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr, GRADIENT: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    logits_ptr += row.to(tl.int64) * VOCAB
    target = tl.load(targets_ptr + row)
    target_logit = _logits_and_slope(tl.load(logits_ptr + target, target >= 0, 0.0), scale, SOFTCAP)[0]

    top, total = tl.full([], -float("inf"), tl.float32), tl.zeros([], tl.float32)
    for first in range(0, VOCAB, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        logits = _logits_and_slope(tl.load(logits_ptr + columns, columns < VOCAB, 0.0), scale, SOFTCAP)[0]
        logits = tl.where(columns < VOCAB, logits, -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, 0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(logits - new_top), 0)
        top = new_top
    tl.store(losses_ptr + row, tl.where(target >= 0, tl.log(total) + (top - target_logit), 0.0))

    if GRADIENT:
        tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
        for first in range(0, VOCAB, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            logits, slope = _logits_and_slope(tl.load(logits_ptr + columns, columns < VOCAB, 0.0), scale, SOFTCAP)
            gradient = (tl.exp(logits - top) / total - (columns == target).to(tl.float32)) * slope
            tl.store(logits_ptr + columns, tl.where(target >= 0, gradient, 0.0), columns < VOCAB)
