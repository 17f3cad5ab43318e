"""Launch settings. They follow from the head dim and dtype alone, so a new length never compiles or tunes."""

from typing import Any, NamedTuple

import triton

from longctx_kernels.attention.contract import Problem


class Tiles(NamedTuple):
    """A program owns `owned` rows, and walks the other side `walked` rows at a time."""

    owned: int
    walked: int
    warps: int
    stages: int


# By (bytes of an element, padded head dim). Each fits in the 99 KiB of shared memory that every GPU since Ampere
# has. float32 runs without tensor cores, where large tiles only spill.
FORWARD = {
    (2, 64): Tiles(128, 64, 4, 3),
    (2, 128): Tiles(128, 64, 8, 2),
    (2, 256): Tiles(64, 32, 4, 2),
    (4, 64): Tiles(32, 32, 4, 1),
    (4, 128): Tiles(32, 16, 4, 1),
    (4, 256): Tiles(16, 16, 4, 1),
}
BACKWARD = FORWARD | {(2, 64): Tiles(64, 64, 4, 2), (2, 128): Tiles(64, 32, 4, 2), (2, 256): Tiles(32, 32, 4, 1)}


def launch_settings(table: dict[tuple[int, int], Tiles], problem: Problem) -> dict[str, Any]:
    """The compile-time arguments that all three kernels take."""
    q, k, v = problem[:3]
    block_dim, block_value_dim = (max(16, triton.next_power_of_2(t.shape[2])) for t in (q, v))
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
