"""The products' tile sizes. They follow from the weights' shape and dtype alone, so a new length never compiles."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longctx_kernels.runtime import INTERPRETED, is_hopper, next_power_of_2

RANK_STEP = tl.constexpr(16)  # the inner dimension of one tensor-core instruction
THIN = 64  # a result up to this wide, as LoRA's are, is bound by reading the rows
_GROUP = tl.constexpr(16)  # blocks of rows that go through all columns together


class Blocks(NamedTuple):
    """A program's result is [rows, columns], and it walks the inner dimension `inner` at a time."""

    rows: int
    columns: int
    inner: int
    warps: int
    stages: int


# All but Hopper's fit in the 99 KiB of shared memory that every GPU since Ampere has.
_ANYWHERE = Blocks(128, 128, 64, 4, 3)
# float32 runs without tensor cores, where large tiles only spill. The interpreter is slow with small ones.
_FLOAT32 = _ANYWHERE if INTERPRETED else Blocks(64, 64, 16, 4, 2)
_ON_HOPPER = Blocks(128, 256, 64, 8, 4)
_THIN_PRODUCT = Blocks(128, 16, 64, 4, 4)
_THIN_SUM = Blocks(16, 128, 64, 4, 4)


def for_product(x: Tensor, columns: int) -> Blocks:
    if x.element_size() == 4:
        return _FLOAT32
    if columns <= THIN:
        return _THIN_PRODUCT._replace(columns=block_for(columns))
    blocks = _large(x)
    return blocks._replace(inner=blocks.inner * 2 // x.element_size())


def for_outer_products(x: Tensor, rows: int, gathers: bool) -> Blocks:
    if x.element_size() == 4:
        return _FLOAT32
    if rows <= THIN:
        return _THIN_SUM._replace(rows=block_for(rows))
    blocks = _large(x)  # Triton gives every other stage to loading the numbers of the rows that it gathers
    return blocks._replace(stages=2 * blocks.stages - 1) if gathers else blocks


def block_for(count: int) -> int:
    """Return the smallest block that holds `count`, and that `tl.dot` takes."""
    return max(16, next_power_of_2(count))


@triton.jit
def block_of(number: tl.tensor, row_blocks: tl.tensor, COLUMN_BLOCKS: tl.constexpr) -> tuple:
    """Return the row and column of a block of the result. Blocks that run together share both operands in L2."""
    first, within = number // (_GROUP * COLUMN_BLOCKS) * _GROUP, number % (_GROUP * COLUMN_BLOCKS)
    height = tl.minimum(row_blocks - first, _GROUP)
    return first + within % height, within // height


def _large(x: Tensor) -> Blocks:
    return _ON_HOPPER if is_hopper(x.device) else _ANYWHERE
