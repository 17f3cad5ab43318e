"""A weight's gradient: the sum of the outer products of its expert's rows. One program owns each block of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.experts.contract import Routing
from longctx_kernels.experts.triton import settings
from longctx_kernels.runtime import cdiv, launching_on


def sum_outer_products(
    routing: Routing, left: Tensor, right: Tensor, gathered: tuple[bool, bool], dtype: torch.dtype
) -> Tensor:
    experts, height, width = len(routing.starts) - 1, left.shape[1], right.shape[1]
    out = left.new_empty(experts, height, width, dtype=dtype)
    blocks = settings.for_outer_products(left, height)
    with launching_on(left.device):
        _outer_products[(experts * cdiv(height, blocks.rows) * cdiv(width, blocks.columns),)](
            left, right, out, routing.tokens, routing.starts, *gathered, experts, height, width, *blocks[:3],
            num_warps=blocks.warps, num_stages=blocks.stages,
        )  # fmt: skip
    return out


@triton.jit
def _outer_products(
    left_ptr: tl.tensor, right_ptr: tl.tensor, out_ptr: tl.tensor, tokens_ptr: tl.tensor, starts_ptr: tl.tensor,
    LEFT_GATHERED: tl.constexpr, RIGHT_GATHERED: tl.constexpr, EXPERTS: tl.constexpr, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_HEIGHT: tl.constexpr, BLOCK_WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (WIDTH + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    BLOCKS: tl.constexpr = (HEIGHT + BLOCK_HEIGHT - 1) // BLOCK_HEIGHT * ACROSS
    if RIGHT_GATHERED and HEIGHT <= BLOCK_HEIGHT:  # all experts read the same columns of the tokens at once, from L2
        expert, block = tl.program_id(0) % EXPERTS, tl.program_id(0) // EXPERTS
    else:
        expert, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    down = block // ACROSS * BLOCK_HEIGHT + tl.arange(0, BLOCK_HEIGHT)
    across = block % ACROSS * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)

    total = tl.zeros([BLOCK_HEIGHT, BLOCK_WIDTH], tl.float32)
    for first in range(tl.load(starts_ptr + expert), tl.load(starts_ptr + expert + 1), STEP):
        rows = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
        left = _load_rows(left_ptr, tokens_ptr, rows, down, LEFT_GATHERED, HEIGHT)
        right = _load_rows(right_ptr, tokens_ptr, rows, across, RIGHT_GATHERED, WIDTH)
        total = tl.dot(left.T, right, total, input_precision="ieee")
    out_ptrs = out_ptr + (expert.to(tl.int64) * HEIGHT + down[:, None]) * WIDTH + across[None, :]
    tl.store(out_ptrs, total, (down[:, None] < HEIGHT) & (across[None, :] < WIDTH))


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
