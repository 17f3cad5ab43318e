"""Merging parts in float32, in a single pass. PyTorch would take several, and not vectorise those of mixed dtypes."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from longctx_kernels.attention.tiling import LOWEST
from longctx_kernels.runtime import cdiv, next_power_of_2

ELEMENTS = tl.constexpr(4096)


def merge(outs: Tensor, lses: Tensor, out: Tensor, earlier_lse: Tensor | None = None, early: bool = False) -> Tensor:
    """Join [parts, tokens, heads, dim] by their [parts, heads, tokens] into `out`, and return its LSE.

    With `earlier_lse`, `out` already holds a result, to which a single part is joined. All are contiguous.
    If `early`, a Hopper GPU launches this while the kernel before it still runs.
    """
    parts, tokens, heads, dim = outs.shape
    lse = lses.new_empty(heads, tokens)
    tile = (1, 32) if earlier_lse is not None else (64, 1)  # a ring has many rows, and decoding many parts
    _merge[(cdiv(tokens * heads, tile[1]),)](
        outs, lses, earlier_lse, out, lse, parts, tokens, heads, dim, next_power_of_2(dim), *tile, early,
        enable_fp_fusion=True, **({"launch_pdl": True} if early else {}),
    )  # fmt: skip
    return lse


def accumulate(total: Tensor, part: Tensor) -> None:
    """total += part, for contiguous tensors."""
    _accumulate[(cdiv(total.numel(), ELEMENTS.value),)](total, part, total.numel())


@triton.jit
def _accumulate(total_ptr: tl.tensor, part_ptr: tl.tensor, count: tl.int64) -> None:
    offsets = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    total, part = tl.load(total_ptr + offsets, offsets < count), tl.load(part_ptr + offsets, offsets < count)
    tl.store(total_ptr + offsets, total + part.to(tl.float32), offsets < count)


@triton.jit(do_not_specialize=["parts", "tokens"])
def _merge(
    outs_ptr: tl.tensor, lses_ptr: tl.tensor, earlier_lse_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    parts: tl.int32, tokens: tl.int32, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    PARTS: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """An online softmax over the parts' LSEs. Tiles are [parts, rows, dims]."""
    rows, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :, None], tl.arange(0, BLOCK_DIM)[None, None, :]
    inside, lse_offsets = rows < tokens * HEADS, rows % HEADS * tokens + rows // HEADS
    offsets, changes = rows.to(tl.int64) * DIM + dims, inside & (dims < DIM)
    top, total = tl.full([1, ROWS, 1], LOWEST, tl.float32), tl.zeros([1, ROWS, 1], tl.float32)
    out = tl.zeros([1, ROWS, BLOCK_DIM], tl.float32)
    if EARLY:
        gdc_wait()
    if earlier_lse_ptr is not None:
        # There is one part, and under packing it does not reach most rows.
        parts = 1
        changes &= tl.load(lses_ptr + lse_offsets, inside, 0.0) != -float("inf")
        earlier = tl.load(earlier_lse_ptr + lse_offsets, inside, 0.0)
        top = tl.maximum(top, earlier)
        total, out = tl.exp(earlier - top), tl.load(out_ptr + offsets, changes, 0.0)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)[:, None, None]
        start = part.to(tl.int64) * tokens * HEADS
        lses = tl.load(lses_ptr + start + lse_offsets, inside & (part < parts), -float("inf"))
        outs = tl.load(outs_ptr + start * DIM + offsets, changes & (part < parts), 0.0)
        new_top = tl.maximum(top, tl.max(lses, 0, keep_dims=True))
        weights, decay, top = tl.exp(lses - new_top), tl.exp(top - new_top), new_top
        total = total * decay + tl.sum(weights, 0, keep_dims=True)
        out = out * decay + tl.sum(weights * outs, 0, keep_dims=True)
    out *= 1.0 / tl.where(total == 0, 1.0, total)
    tl.store(out_ptr + offsets, out.to(out_ptr.dtype.element_ty), changes)
    tl.store(lse_ptr + lse_offsets, top + tl.log(total), inside)
