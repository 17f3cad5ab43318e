"""Loading, storing and scoring tiles. Offsets are 64-bit: a long sequence passes 2^31 elements."""

import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.attention.tiling import LOG2_E
from longctx_kernels.tanh import tanh


def strided(tensor: Tensor) -> tuple[Tensor, int, int]:
    """Return a [tokens, heads, dim] tensor as three kernel arguments: itself, its token stride and its head stride."""
    if tensor.stride(2) != 1:
        tensor = tensor.contiguous()
    return tensor, tensor.stride(0), tensor.stride(1)


@triton.jit
def load_tile(
    head_ptr: tl.tensor, stride: tl.tensor, first: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load ROWS rows of one head, zero past DIM and, if RAGGED, past row `count`."""
    rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    pointers = head_ptr + tl.cast(first, tl.int64) * stride + (rows.to(tl.int64) * stride + dims)
    inside = dims < DIM
    if RAGGED:
        inside = inside & (first + rows < count)
    return tl.load(pointers, inside, 0.0) if RAGGED or DIM != BLOCK_DIM else tl.load(pointers)


@triton.jit
def store_tile(
    ptr: tl.tensor, tile: tl.tensor, first: tl.tensor, count: tl.tensor, head: tl.tensor, heads: tl.tensor,
    DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Write rows of one head of a contiguous [count, heads, DIM] tensor."""
    rows, dims = first + tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    pointers = ptr + (rows.to(tl.int64) * heads + head) * DIM + dims
    tl.store(pointers, tile.to(ptr.dtype.element_ty), (rows < count) & (dims < DIM))


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Return a @ b + total in b's dtype, summed in float32. float32 stays float32: the default would be TF32."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def scores_and_slope(a: tl.tensor, b: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tuple:
    """Return the scores of a's rows against b's, before `in_base_2`, and the softcap's derivative at them."""
    return capped(product(a, tl.trans(b)), scale, SOFTCAP)


@triton.jit
def capped(scores: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tuple:
    """Return the scores after the softcap's tanh, if there is one, and its derivative at them."""
    slope = 1.0
    if SOFTCAP is not None:
        scores = tanh(scores * (scale / SOFTCAP))
        slope = 1.0 - scores * scores
    return scores, slope


@triton.jit
def in_base_2(scores: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Scale scores for exp2. This comes last, so that it fuses with the subtraction into one instruction."""
    return scores * ((scale if SOFTCAP is None else SOFTCAP) * LOG2_E)


@triton.jit
def visible(lo: tl.tensor, hi: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    columns = first + tl.arange(0, COLUMNS)[None, :]
    return (columns >= lo[:, None]) & (columns < hi[:, None])
