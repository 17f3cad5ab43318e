"""Which queries mask tiles and which gather their keys, and the launch settings of the kernels that gather."""

from typing import Any, NamedTuple

from longctx_kernels.attention.contract import Problem
from longctx_kernels.runtime import cdiv, is_hopper, next_power_of_2

MAX_BLOCK_SIZE = 16
MIN_RING = 128  # blocks; no tile of keys is wider
CHUNK = 4096  # queries in one launch for dK and dV, whose Q and dO should stay in L2
BREAK_EVEN = 16  # measured on an H100, where Qwen4's queries gain from gathering beyond 32K keys


class Tiles(NamedTuple):
    rows: int  # that a step gathers
    warps: int
    stages: int


# By the bytes of an element. The first fit in the 99 KiB of shared memory that every GPU since Ampere has.
ANYWHERE = {2: Tiles(32, 4, 2), 4: Tiles(16, 4, 1)}
ON_HOPPER = {"forward": Tiles(32, 2, 3), "queries": Tiles(32, 2, 3), "keys": Tiles(32, 4, 3)}


def break_even_blocks(selected_blocks: int, group: int, block_size: int) -> int:
    """Return the span at which masking tiles costs about as much as gathering, with `group` query heads on a KV head.

    Tiles cost in proportion to the span. Gathering costs in proportion to the selection: K and V twice, shared by a
    KV head's queries, and Q and dO once, shared by a block's keys.
    """
    return next_power_of_2(int(BREAK_EVEN * selected_blocks * (2 / group + 1 / block_size)))


def ring_blocks(problem: Problem) -> int:
    """Return how many blocks a query's span may touch for it to mask tiles. One with a wider span gathers its keys."""
    assert problem.indices is not None
    group, size = problem.q.shape[1] // problem.k.shape[1], problem.block_size
    break_even = break_even_blocks(problem.indices.shape[1], group, size)
    return max(MIN_RING, min(break_even, next_power_of_2(cdiv(len(problem.k), size))))


def launch_settings(kernel: str, problem: Problem) -> dict[str, Any]:
    """Return the compile-time arguments that all three kernels take."""
    q, k, v = problem.q, problem.k, problem.v
    on_hopper = is_hopper(q.device) and q.element_size() == 2
    tiles = ON_HOPPER[kernel] if on_hopper else ANYWHERE[q.element_size()]
    return {
        "GROUP": q.shape[1] // k.shape[1],
        "DIM": q.shape[2],
        "VALUE_DIM": v.shape[2],
        "BLOCK_DIM": max(16, next_power_of_2(q.shape[2])),
        "BLOCK_VALUE_DIM": max(16, next_power_of_2(v.shape[2])),
        "SOFTCAP": problem.softcap,
        "SIZE": problem.block_size,
        "ROWS": tiles.rows,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        "enable_fp_fusion": True,
    }
