"""Merging one part's 16-bit result into a running float32 one, in a single pass. PyTorch would not vectorise it."""

import triton
import triton.language as tl
from torch import Tensor

ROWS = tl.constexpr(32)
ELEMENTS = tl.constexpr(4096)


def blend(total: Tensor, part: Tensor, share: Tensor) -> None:
    """total += share * (part - total), for contiguous [tokens, heads, dim] and shares of [heads, tokens]."""
    tokens, heads, dim = total.shape
    grid = (triton.cdiv(tokens * heads, ROWS.value),)
    _blend[grid](total, part, share, tokens, heads, dim, triton.next_power_of_2(dim), enable_fp_fusion=True)


def accumulate(total: Tensor, part: Tensor) -> None:
    """total += part, for contiguous tensors."""
    _accumulate[(triton.cdiv(total.numel(), ELEMENTS.value),)](total, part, total.numel())


@triton.jit
def _accumulate(total_ptr: tl.tensor, part_ptr: tl.tensor, count: tl.int64) -> None:
    offsets = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    total, part = tl.load(total_ptr + offsets, offsets < count), tl.load(part_ptr + offsets, offsets < count)
    tl.store(total_ptr + offsets, total + part.to(tl.float32), offsets < count)


@triton.jit(do_not_specialize=["tokens"])
def _blend(
    total_ptr: tl.tensor, part_ptr: tl.tensor, share_ptr: tl.tensor, tokens: tl.int32,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    rows, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    share = tl.load(share_ptr + rows % HEADS * tokens + rows // HEADS, rows < tokens * HEADS, 0.0)
    offsets, changes = rows.to(tl.int64) * DIM + dims, (share != 0) & (dims < DIM)
    total, part = tl.load(total_ptr + offsets, changes, 0.0), tl.load(part_ptr + offsets, changes, 0.0)
    tl.store(total_ptr + offsets, total + share * (part.to(tl.float32) - total), changes)
