"""A weight's gradient: the sum of the outer products of its expert's rows.

One program owns each block of a large gradient. LoRA's are so thin that the busiest expert's programs would run long
after all others, so their rows are cut into chunks. A second kernel adds the partial sums, always in the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.experts.contract import Routing
from longctx_kernels.experts.triton import settings
from longctx_kernels.runtime import cdiv, launching_on, next_power_of_2

CHUNK = 2048  # rows; a multiple of the tile. Expert e's rows in chunk c give partial sum number e + c
_ADDED = tl.constexpr(1024)  # elements of a program


def sum_outer_products(
    routing: Routing, left: Tensor, right: Tensor, gathered: tuple[bool, bool], dtype: torch.dtype
) -> Tensor:
    experts, height, width = len(routing.starts) - 1, left.shape[1], right.shape[1]
    out, chunk = left.new_empty(experts, height, width, dtype=dtype), CHUNK if height <= settings.THIN else None
    sums = left.new_empty(experts + len(routing.tokens) // chunk, height, width, dtype=torch.float32) if chunk else out
    blocks = settings.for_outer_products(left, height, any(gathered))
    with launching_on(left.device):
        _outer_products[(len(sums) * cdiv(height, blocks.rows) * cdiv(width, blocks.columns),)](
            left, right, sums, routing.tokens, routing.starts, *gathered, chunk, experts, next_power_of_2(experts),
            height, width, *blocks[:3], num_warps=blocks.warps, num_stages=blocks.stages, enable_fp_fusion=True,
        )  # fmt: skip
        if chunk:
            _add_chunks[(experts, cdiv(height * width, _ADDED.value))](
                sums, out, routing.starts, chunk, height * width, enable_fp_fusion=True
            )
    return out


@triton.jit
def _outer_products(
    left_ptr: tl.tensor, right_ptr: tl.tensor, sums_ptr: tl.tensor, tokens_ptr: tl.tensor, starts_ptr: tl.tensor,
    LEFT_GATHERED: tl.constexpr, RIGHT_GATHERED: tl.constexpr, CHUNK: tl.constexpr, EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BLOCK_HEIGHT: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (WIDTH + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    BLOCKS: tl.constexpr = (HEIGHT + BLOCK_HEIGHT - 1) // BLOCK_HEIGHT * ACROSS
    if RIGHT_GATHERED and CHUNK is not None:  # all experts read the same columns of the tokens at once, from L2
        count = tl.num_programs(0) // BLOCKS
        number, block = tl.program_id(0) % count, tl.program_id(0) // count
    else:
        number, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    down = block // ACROSS * BLOCK_HEIGHT + tl.arange(0, BLOCK_HEIGHT)
    across = block % ACROSS * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    start, stop = _rows_of_sum(number, starts_ptr, CHUNK, EXPERTS, BLOCK_EXPERTS)

    total = tl.zeros([BLOCK_HEIGHT, BLOCK_WIDTH], tl.float32)
    for first in range(start, stop, STEP):
        rows = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
        left = _load_rows(left_ptr, tokens_ptr, rows, down, LEFT_GATHERED, HEIGHT)
        right = _load_rows(right_ptr, tokens_ptr, rows, across, RIGHT_GATHERED, WIDTH)
        total = tl.dot(left.T, right, total, input_precision="ieee")
    sums_ptrs = sums_ptr + (number.to(tl.int64) * HEIGHT + down[:, None]) * WIDTH + across[None, :]
    tl.store(sums_ptrs, total, (down[:, None] < HEIGHT) & (across[None, :] < WIDTH))


@triton.jit
def _rows_of_sum(
    number: tl.tensor, starts_ptr: tl.tensor, CHUNK: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr
) -> tuple:
    """Return the range of rows that a sum is over, which may be empty."""
    if CHUNK is None:
        start, stop = tl.load(starts_ptr + number), tl.load(starts_ptr + number + 1)
    else:
        experts = tl.arange(0, BLOCK_EXPERTS)
        first_sums = experts + tl.load(starts_ptr + experts, experts < EXPERTS, 0) // CHUNK
        expert = tl.sum(((first_sums <= number) & (experts < EXPERTS)).to(tl.int32), 0) - 1
        start = tl.maximum(tl.load(starts_ptr + expert), (number - expert) * CHUNK)
        stop = tl.minimum(tl.load(starts_ptr + expert + 1), (number - expert + 1) * CHUNK)
    return start, stop


@triton.jit
def _load_rows(
    ptr: tl.tensor, tokens_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, GATHERED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    inside = columns[None, :] < WIDTH
    if GATHERED:
        rows = tl.load(tokens_ptr + rows)
        inside &= rows[:, None] >= 0
    return tl.load(ptr + rows[:, None].to(tl.int64) * WIDTH + columns[None, :], inside, 0.0)


@triton.jit
def _add_chunks(
    sums_ptr: tl.tensor, out_ptr: tl.tensor, starts_ptr: tl.tensor, CHUNK: tl.constexpr, SIZE: tl.constexpr
) -> None:
    expert, offsets = tl.program_id(0).to(tl.int64), tl.program_id(1) * _ADDED + tl.arange(0, _ADDED)
    total = tl.zeros([_ADDED], tl.float32)
    for chunk in range(tl.load(starts_ptr + expert) // CHUNK, tl.load(starts_ptr + expert + 1) // CHUNK + 1):
        total += tl.load(sums_ptr + (expert + chunk) * SIZE + offsets, offsets < SIZE, 0.0)
    tl.store(out_ptr + expert * SIZE + offsets, total, offsets < SIZE)
