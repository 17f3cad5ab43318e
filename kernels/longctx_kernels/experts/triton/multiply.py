"""The grouped product: each tile of rows times its expert's weight, plus a low-rank update."""

import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.experts.contract import Routing, Update
from longctx_kernels.experts.triton import settings
from longctx_kernels.experts.triton.quantize import quantize_rows
from longctx_kernels.experts.triton.routing import TILE
from longctx_kernels.experts.triton.settings import RANK_STEP, block_of
from longctx_kernels.runtime import INTERPRETED, cdiv, is_device_error, is_hopper, launching_on, say_once, summary_of

_hopper_failed = False


def multiply(routing: Routing, x: Tensor, weight: Tensor, gathered: bool, update: Update | None, fp8: bool) -> Tensor:
    (experts, inner, columns), rows = weight.shape, len(routing.tokens)
    out, row_scales, column_scales = x.new_empty(rows, columns), None, None
    if fp8:  # whose tensor cores want the inner dimension contiguous on both sides
        (x, row_scales), (weight, column_scales) = quantize_rows(x), quantize_rows(weight.mT)
        weight = weight.mT
    elif _suits_hopper(x, weight) and _try_on_hopper(routing, x, weight, gathered, update, out):
        return out
    low_rank, factor = update or (None, None)
    blocks = settings.for_product(x, columns)
    with launching_on(x.device):
        _grouped_product[(rows // blocks.rows * cdiv(columns, blocks.columns),)](
            x, weight, low_rank, factor, row_scales, column_scales, out, routing.tokens if gathered else None,
            routing.tile_experts, experts, inner, columns, 0 if factor is None else factor.shape[1], *weight.stride(),
            *blocks[:3], num_warps=blocks.warps, num_stages=blocks.stages, enable_fp_fusion=True,
        )  # fmt: skip
    return out


def _suits_hopper(x: Tensor, weight: Tensor) -> bool:
    """Return whether the Gluon kernel takes this product: a large one, whose rows are dense and aligned for TMA."""
    if _hopper_failed or INTERPRETED or not is_hopper(x.device) or weight.shape[2] <= settings.THIN:
        return False
    is_dense = weight.is_contiguous() or weight.mT.is_contiguous()
    is_aligned = x.data_ptr() % 16 == weight.data_ptr() % 16 == weight.shape[1] % 8 == weight.shape[2] % 8 == 0
    return x.element_size() == 2 and is_dense and is_aligned


def _try_on_hopper(
    routing: Routing, x: Tensor, weight: Tensor, gathered: bool, update: Update | None, out: Tensor
) -> bool:
    """Return whether the Gluon kernel wrote `out`. If it fails to import or compile, it is passed over from then on."""
    global _hopper_failed
    try:
        from longctx_kernels.experts import hopper

        hopper.multiply(routing, x, weight, gathered, update, out)
    except Exception as error:  # a Triton release can break a kernel with an error of any type
        if is_device_error(error):
            raise
        _hopper_failed = True
        say_once(
            "the experts' large products run on a slower Triton kernel, "
            f"since the Gluon one failed to load or compile: {summary_of(error)}"
        )
    return not _hopper_failed


@triton.jit
def _grouped_product(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, low_rank_ptr: tl.tensor, factor_ptr: tl.tensor,
    row_scales_ptr: tl.tensor, column_scales_ptr: tl.tensor, out_ptr: tl.tensor, tokens_ptr: tl.tensor,
    tile_experts_ptr: tl.tensor, EXPERTS: tl.constexpr, INNER: tl.constexpr, COLUMNS: tl.constexpr, RANK: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr, INNER_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, BLOCK_INNER: tl.constexpr,
) -> None:  # fmt: skip
    COLUMN_BLOCKS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    row_block, column_block = block_of(tl.program_id(0), tl.num_programs(0) // COLUMN_BLOCKS, COLUMN_BLOCKS)
    first_row = row_block * BLOCK_ROWS
    expert = tl.load(tile_experts_ptr + first_row // TILE).to(tl.int64)
    if expert == EXPERTS:
        return
    rows = (first_row + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    columns = column_block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    sources = rows if tokens_ptr is None else tl.load(tokens_ptr + rows).to(tl.int64)
    is_row, is_column = sources >= 0, columns < COLUMNS
    inner = tl.arange(0, BLOCK_INNER)
    x_ptrs = x_ptr + sources * INNER + inner[None, :]
    weight_ptrs = weight_ptr + expert * EXPERT_STRIDE + (inner[:, None] * INNER_STRIDE + columns * COLUMN_STRIDE)

    total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for first in range(0, INNER, BLOCK_INNER):
        inside = inner < INNER - first
        x = tl.load(x_ptrs + first, is_row & inside[None, :], 0.0)
        weight = tl.load(weight_ptrs + first * INNER_STRIDE, inside[:, None] & is_column, 0.0)
        total = tl.dot(x, weight, total, input_precision="ieee")
    if row_scales_ptr is not None:
        total *= tl.load(row_scales_ptr + sources, is_row, 0.0)
        total *= tl.load(column_scales_ptr + expert * COLUMNS + columns, is_column, 0.0)
    if low_rank_ptr is not None:
        for first in range(0, RANK, RANK_STEP):
            ranks = first + tl.arange(0, RANK_STEP)
            low_rank = tl.load(low_rank_ptr + rows * RANK + ranks[None, :])
            factor = tl.load(factor_ptr + (expert * RANK + ranks[:, None]) * COLUMNS + columns, is_column, 0.0)
            total = tl.dot(low_rank, factor, total, input_precision="ieee")
    tl.store(out_ptr + rows * COLUMNS + columns, total, is_column)
