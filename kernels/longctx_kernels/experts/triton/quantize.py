"""Rounding the operands of a product to FP8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.runtime import cdiv, launching_on

_FP8 = torch.float8_e4m3fn
_LARGEST = tl.constexpr(torch.finfo(_FP8).max)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return contiguous FP8 codes for a matrix or a stack of them, and each row's scale, which is a power of two."""
    codes, scales = x.new_empty(x.shape, dtype=_FP8), x.new_empty(x.shape[:-1], dtype=torch.float32)
    (rows, width), matrices, matrix_stride = x.shape[-2:], *((len(x), x.stride(0)) if x.ndim == 3 else (1, 0))
    block_rows, block_width = (8, 512) if x.stride(-1) == 1 else (64, 128)
    with launching_on(x.device):
        _quantize_rows[(cdiv(rows, block_rows), matrices)](
            x, codes, scales, rows, rows if x.ndim == 3 else None, width, matrix_stride, *x.stride()[-2:], block_rows,
            block_width, enable_fp_fusion=True,
        )  # fmt: skip
    return codes, scales


@triton.jit(do_not_specialize=["count"])
def _quantize_rows(
    x_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor, count: tl.int32, COUNT: tl.constexpr,
    WIDTH: tl.constexpr, MATRIX_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Read the rows twice: for their largest values, and then from L2 to round them."""
    matrix = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    is_row = rows < (count if COUNT is None else COUNT)  # only a constant lets a transposed weight's loads be wide
    row_ptrs = x_ptr + matrix * MATRIX_STRIDE + rows * ROW_STRIDE
    largest = tl.full([BLOCK_ROWS, BLOCK_WIDTH], 1e-12, tl.float32)
    for first in range(0, WIDTH, BLOCK_WIDTH):
        columns = first + tl.arange(0, BLOCK_WIDTH)[None, :]
        x = tl.load(row_ptrs + columns * COLUMN_STRIDE, is_row & (columns < WIDTH), 0.0)
        largest = tl.maximum(largest, tl.abs(x.to(tl.float32)))
    bits = (tl.max(largest, 1, keep_dims=True) / _LARGEST).to(tl.int32, bitcast=True)
    scales = ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)  # rounded up to a power of two
    places, inverse = matrix * count + rows, 1.0 / scales
    tl.store(scales_ptr + places, scales, is_row)
    for first in range(0, WIDTH, BLOCK_WIDTH):
        columns = first + tl.arange(0, BLOCK_WIDTH)[None, :]
        x = tl.load(row_ptrs + columns * COLUMN_STRIDE, is_row & (columns < WIDTH), 0.0)
        tl.store(codes_ptr + places * WIDTH + columns, x.to(tl.float32) * inverse, is_row & (columns < WIDTH))
