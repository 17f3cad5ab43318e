"""Launch settings. They follow from the head dim and dtype alone, so a new length never compiles or tunes."""

from typing import Any, NamedTuple

import triton

from longctx_kernels.attention.contract import Problem
from longctx_kernels.runtime import INTERPRETED, next_power_of_2


class Tiles(NamedTuple):
    """A program owns `owned` rows, and walks the other side `walked` rows at a time."""

    owned: int
    walked: int
    warps: int
    stages: int


class Kernel(NamedTuple):
    """Tiles by (bytes of an element, padded head dim)."""

    anywhere: dict[tuple[int, int], Tiles]  # fit in the 99 KiB of shared memory that every GPU since Ampere has
    on_hopper: dict[tuple[int, int], Tiles]  # where others were faster on an H100


# float32 runs without tensor cores, where large tiles only spill.
_FLOAT32 = {(4, 64): Tiles(32, 32, 4, 1), (4, 128): Tiles(32, 16, 4, 1), (4, 256): Tiles(16, 16, 4, 1)}
_FORWARD = _FLOAT32 | {(2, 64): Tiles(128, 64, 4, 3), (2, 128): Tiles(128, 64, 8, 2), (2, 256): Tiles(64, 32, 4, 2)}
_BACKWARD = _FLOAT32 | {(2, 64): Tiles(64, 64, 4, 2), (2, 128): Tiles(64, 32, 4, 2), (2, 256): Tiles(32, 32, 4, 1)}
FORWARD = Kernel(
    _FORWARD | {(2, 512): Tiles(32, 32, 8, 1), (4, 512): Tiles(16, 16, 8, 1)},
    {(2, 64): Tiles(64, 128, 4, 3), (2, 128): Tiles(64, 64, 4, 3), (2, 512): Tiles(64, 32, 8, 2)},
)
BACKWARD = Kernel(_BACKWARD, {(2, 64): Tiles(64, 64, 4, 3), (2, 128): Tiles(128, 64, 8, 3)})
WIDE_BACKWARD = {2: Tiles(128, 64, 8, 3), 4: Tiles(32, 16, 4, 1)}  # by the bytes of an element, on any GPU


def launch_settings(kernel: Kernel, problem: Problem) -> dict[str, Any]:
    """Return the compile-time arguments that all three kernels take."""
    q, k, v = problem.q, problem.k, problem.v
    block_dim, block_value_dim = (max(16, next_power_of_2(t.shape[2])) for t in (q, v))
    on_hopper = not INTERPRETED and triton.runtime.driver.active.get_current_target().arch == 90
    table = kernel.anywhere | kernel.on_hopper if on_hopper else kernel.anywhere
    tiles = table[q.element_size(), max(block_dim, block_value_dim, 64)]
    return {
        "GROUP": q.shape[1] // k.shape[1],
        "DIM": q.shape[2],
        "VALUE_DIM": v.shape[2],
        "BLOCK_DIM": block_dim,
        "BLOCK_VALUE_DIM": block_value_dim,
        "SOFTCAP": problem.softcap,
        "OWNED": tiles.owned,
        "WALKED": tiles.walked,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        "enable_fp_fusion": True,
    }
