"""Merging one part's output into the running one, in a single pass."""

import triton
import triton.language as tl
from torch import Tensor

ROWS = tl.constexpr(32)


def blend(total: Tensor, part: Tensor, share: Tensor) -> None:
    """total += share * (part - total), for contiguous [tokens, heads, dim] and shares of [heads, tokens]."""
    tokens, heads, dim = total.shape
    grid = (triton.cdiv(tokens * heads, ROWS.value),)
    _blend[grid](total, part, share, tokens, heads, dim, triton.next_power_of_2(dim), enable_fp_fusion=True)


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
