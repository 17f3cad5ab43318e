"""Scaling attention's output by the share that sinks leave to the keys, in one pass and with no float32 copy."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from longctx_kernels.runtime import cdiv, launching_on, next_power_of_2

_ELEMENTS = 4096  # of a program


class ScaleHeads(torch.autograd.Function):
    """Returns [tokens, heads, dim] times [tokens, heads]. Both are contiguous."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, share: Tensor) -> Tensor:
        ctx.save_for_backward(out, share)
        return _launch(out, share, None, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_scaled: Tensor) -> tuple[Tensor, Tensor]:
        out, share = ctx.saved_tensors
        d_share = torch.empty_like(share)
        return _launch(d_scaled.contiguous(), share, out, d_share), d_share


def _launch(x: Tensor, share: Tensor, other: Tensor | None, dots: Tensor | None) -> Tensor:
    scaled, width = torch.empty_like(x), next_power_of_2(x.shape[2])
    rows = max(_ELEMENTS // width, 1)
    with launching_on(x.device):
        _scale_heads[(cdiv(share.numel(), rows),)](
            x, share, scaled, other, dots, share.numel(), x.shape[2], width, rows, enable_fp_fusion=True
        )
    return scaled


@triton.jit(do_not_specialize=["count"])
def _scale_heads(
    x_ptr: tl.tensor, share_ptr: tl.tensor, scaled_ptr: tl.tensor, other_ptr: tl.tensor, dots_ptr: tl.tensor,
    count: tl.int64, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Scale each row of x. In the backward, also write its dot product with the other tensor's row."""
    rows, dims = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    offsets, inside = rows * DIM + dims, (rows < count) & (dims < DIM)
    x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    tl.store(scaled_ptr + offsets, x * tl.load(share_ptr + rows, rows < count, 0.0), inside)
    if other_ptr is not None:
        other = tl.load(other_ptr + offsets, inside, 0.0).to(tl.float32)
        tl.store(dots_ptr + rows, tl.sum(x * other, 1, keep_dims=True), rows < count)
