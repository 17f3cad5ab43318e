"""Merging parts in float32, in a single pass. PyTorch would take several, and not vectorise those of mixed dtypes."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from longctx_kernels.attention.tiling import LOWEST
from longctx_kernels.launch import Launch, cached_jit
from longctx_kernels.runtime import cdiv, next_power_of_2

ELEMENTS = tl.constexpr(4096)


def merge(total: Tensor, total_lse: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """Join one part's `out` and `lse` to `total` in place, and return their joint LSE. All are contiguous."""
    tokens, heads, dim = out.shape
    joint_lse, width = torch.empty_like(lse), next_power_of_2(dim)
    rows = max(min(ELEMENTS.value // width, 32), 1)
    _merge[(cdiv(tokens * heads, rows),)](
        out, lse, total_lse, total, joint_lse, 1, tokens, heads, dim, width, 1, rows, False, enable_fp_fusion=True
    )
    return joint_lse


def merge_of_splits(splits: int, tokens: int, heads: int, dim: int, early: bool) -> Launch:
    """Return the launch that joins [splits, tokens, heads, dim] by their [splits, heads, tokens].

    It takes those two, None, and room for the result and, unless None, for its LSE. If `early`, a Hopper GPU starts
    it while the kernel before it still runs.
    """
    width = next_power_of_2(dim)
    return Launch(
        _merge, (tokens * heads,), *[None] * 5, splits, tokens, heads, dim, width, min(2 * ELEMENTS.value // width, 64),
        1, early, enable_fp_fusion=True, **({"launch_pdl": True} if early else {}),
    )  # fmt: skip


def accumulate(total: Tensor, part: Tensor) -> None:
    """Add `part` to `total`. Both are contiguous."""
    _accumulate[(cdiv(total.numel(), ELEMENTS.value),)](total, part, total.numel())


@triton.jit
def _accumulate(total_ptr: tl.tensor, part_ptr: tl.tensor, count: tl.int64) -> None:
    offsets = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    total, part = tl.load(total_ptr + offsets, offsets < count), tl.load(part_ptr + offsets, offsets < count)
    tl.store(total_ptr + offsets, total + part.to(tl.float32), offsets < count)


@cached_jit(do_not_specialize=["parts", "tokens"])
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
    if lse_ptr is not None:
        tl.store(lse_ptr + lse_offsets, top + tl.log(total), inside)
