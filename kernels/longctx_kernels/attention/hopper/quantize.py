"""The kernel that quantizes a tensor as `attention/quantize.py` defines, and how the other kernels find its scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longctx_kernels.attention import quantize as scheme
from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.quantize import FP8, INT8, LARGEST, Quantized, padded_width
from longctx_kernels.attention.spans import queries_of_keys
from longctx_kernels.runtime import cdiv

BLOCK, SMALLEST_TOP = tl.constexpr(scheme.BLOCK), tl.constexpr(scheme.SMALLEST_TOP)
SLAB_DIMS = tl.constexpr(128)


def quantize_inputs(problem: Problem, *, v_in_slabs: bool) -> tuple[Quantized, Quantized, Quantized]:
    q, k, v, lo, hi = problem.q, problem.k, problem.v, problem.lo, problem.hi
    of_keys = queries_of_keys(lo, hi, len(k))
    return quantize(q, lo, hi, INT8), quantize(k, *of_keys, INT8), quantize(v, *of_keys, FP8, v_in_slabs)


def quantize(x: Tensor, lo: Tensor, hi: Tensor, dtype: torch.dtype, in_slabs: bool = False) -> Quantized:
    """Return `x`, which TMA can address, in 8 bits with its scales.

    The tensor cores take 8-bit operands only with the summed index last, so the forward's V is stored in slabs. Those
    are [slabs, blocks * dims, heads, BLOCK]: up to SLAB_DIMS of the dims, transposed block by block.
    """
    tokens, heads, dim = x.shape
    blocks, width = cdiv(tokens, BLOCK.value), padded_width(dim)
    dims = min(width, SLAB_DIMS.value)
    shape = (width // dims, blocks * dims, heads, BLOCK.value) if in_slabs else (tokens, heads, width)
    result = Quantized(x.new_empty(shape, dtype=dtype), x.new_empty(heads, blocks * BLOCK.value, dtype=torch.float32))
    _quantize[(blocks * heads,)](
        x, *x.stride()[:2], lo, hi, *result, tokens, heads, dim, width, LARGEST[dtype], in_slabs,
        num_warps=width // 16, enable_fp_fusion=True,
    )  # fmt: skip
    return result


@gluon.jit(do_not_specialize=["tokens", "heads"])
def _quantize(
    x_ptr: gl.tensor, stride: gl.int64, head_stride: gl.int64, lo_ptr: gl.tensor, hi_ptr: gl.tensor,
    values_ptr: gl.tensor, scales_ptr: gl.tensor, tokens: gl.int32, heads: gl.int32, DIM: gl.constexpr,
    WIDTH: gl.constexpr, LIMIT: gl.constexpr, IN_SLABS: gl.constexpr,
) -> None:  # fmt: skip
    LAYOUT: gl.constexpr = _layout(WIDTH, IN_SLABS)
    ROTATED: gl.constexpr = values_ptr.dtype.element_ty == gl.int8
    GAIN: gl.constexpr = WIDTH**0.5 if ROTATED else 1.0
    block, head = (gl.program_id(0) // heads).to(gl.int64), gl.program_id(0) % heads
    places = gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))
    dims = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    order = _in_register_order(places) if IN_SLABS else places
    rows = block * BLOCK + order
    inside = rows < tokens
    offsets = gl.multiple_of(rows * stride + head * head_stride, 8)[:, None] + dims
    x = gl.load(x_ptr + offsets, inside[:, None] & (dims < DIM), 0.0).to(gl.float32)
    starts = gl.load(hi_ptr + rows - 1, inside & (order > 0), 1) <= gl.load(lo_ptr + rows, inside, 0)
    if ROTATED:
        x = _rotated(x, dims)

    # Compared as integers, a NaN is the largest, so it reaches the scale. INT8 alone would lose it.
    amax = gl.max(gl.abs(x).to(gl.int32, bitcast=True), 1)
    amax = _largest_in_piece(amax, order, starts).to(gl.float32, bitcast=True)
    amax = gl.where(amax < SMALLEST_TOP * GAIN, SMALLEST_TOP * GAIN, amax)
    gl.store(scales_of_head(scales_ptr, head, tokens) + rows, amax * (1 / (LIMIT * GAIN)))

    x *= (LIMIT / amax)[:, None]
    if ROTATED:
        x = (x + 12582912.0).to(gl.int32, bitcast=True)  # 1.5 * 2^23 leaves the nearest integer in the low bits
    if IN_SLABS:
        DIMS: gl.constexpr = min(WIDTH, SLAB_DIMS)
        slab_rows = (dims // DIMS * gl.cdiv(tokens, BLOCK) + block) * DIMS + dims % DIMS
        offsets = (slab_rows * heads + head) * BLOCK + places[:, None]
        COLUMNS: gl.constexpr = _layout(WIDTH, True, True)
        gl.store(values_ptr + gl.convert_layout(offsets, COLUMNS), gl.convert_layout(x, COLUMNS))
    else:
        gl.store(values_ptr + (rows[:, None] * heads + head) * WIDTH + dims, x, inside[:, None])


@gluon.constexpr_function
def _layout(width: int, in_slabs: bool, by_columns: bool = False) -> gl.DistributedLinearLayout:
    """Return a layout whose loads and stores fill whole sectors, with no pass through shared memory.

    For slabs, a thread holds four rows.
    """
    rows, columns = [[1 << bit, 0] for bit in range(7)], [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    if in_slabs:
        own = rows[:2] + columns[:3] if by_columns else columns[:3] + rows[:2]
        parts = own + columns[5:6], columns[3:5] + rows[2:5], columns[6:] + rows[5:]
    else:
        warp_rows = len(columns) - 1
        parts = columns[:3] + columns[5:] + rows[warp_rows:], columns[3:5] + rows[:3], rows[3:warp_rows]
    return gl.DistributedLinearLayout(*parts, [], [128, width])


@gluon.jit
def _rotated(x: gl.tensor, dims: gl.tensor) -> gl.tensor:
    """Return the Walsh-Hadamard transform of the rows: each bit of the dims turns pairs (a, b) into (a + b, a - b)."""
    WIDTH: gl.constexpr = x.shape[1]
    x = gl.where(dims * dims * 30011 & 2**15 == 0, x, -x)
    for bit in gl.static_range(8):
        if 1 << bit < WIDTH:
            pairs = x.reshape([BLOCK, WIDTH >> (bit + 1), 2, 1 << bit])
            sums = gl.broadcast(gl.sum(pairs, 2, keep_dims=True), pairs)[0].reshape([BLOCK, WIDTH])
            sums = gl.convert_layout(sums, x.type.layout, assert_trivial=True)
            x = gl.where(dims >> bit & 1 == 0, sums, sums - 2 * x)
    return x


@gluon.jit
def _largest_in_piece(values: gl.tensor, order: gl.tensor, starts: gl.tensor) -> gl.tensor:
    """Return for each row the largest value of its document within the block. `starts` marks where one begins."""
    first = 0
    while first < BLOCK:
        end = gl.min(gl.where(starts & (order > first), order, BLOCK), 0)
        piece = (order >= first) & (order < end)
        values, first = gl.where(piece, gl.max(gl.where(piece, values, 0), 0), values), end
    return values


@triton.jit
def _in_register_order(place: tl.tensor) -> tl.tensor:
    """Return the key that a slab stores at each place.

    Of every 16 keys, a thread has the scores of two separate pairs, and must supply them as four in a row.
    """
    return (place & ~14) | ((place & 2) << 2) | ((place & 12) >> 1)


@triton.jit
def scales_of_head(scales_ptr: tl.tensor, head: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Return the address of a head's first scale."""
    return scales_ptr + head * ((tokens + BLOCK - 1) & -BLOCK)


@triton.jit
def scales_seen(head_ptr: tl.tensor, first: tl.tensor, lo: tl.tensor, hi: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    """Return for each row the scale of the keys that it sees in the block of `first`.

    A row sees one document, so there is one such scale. With no mask it is the same for all rows.
    """
    if MASKED:
        first = tl.minimum(tl.maximum(lo, first), hi - 1)
    return tl.load(head_ptr + tl.maximum(first, 0))
