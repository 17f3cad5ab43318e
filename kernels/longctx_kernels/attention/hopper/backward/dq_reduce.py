"""How the key kernel also computes dQ, which needs the dS of both warpgroups.

They put dS in shared memory, and take turns to compute the previous step's dQ from it. The turns keep them half a step
apart, so that one multiplies while the other takes exponentials. One more warp adds dQ to its sum in global memory,
with a TMA reduction.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from longctx_kernels.attention.hopper.backward.schedule import KEYS, Schedule, block_and_head
from longctx_kernels.attention.hopper.compat import tma_add
from longctx_kernels.attention.hopper.pipeline import Pipeline, create_pipeline
from longctx_kernels.attention.hopper.tiles import WARPGROUP_ROWS, accumulator_layout, tile_layout

SUM_ROWS = gl.constexpr(64)  # a step's dQ, as rows of the [*, 128] sum


class DqPipelines(NamedTuple):
    """The buffers for dS and dQ. Item i of each belongs to step i."""

    ds: Pipeline  # needs no release: a warpgroup commits a step's dS only after it has used the one before
    dq: Pipeline


@gluon.jit
def create_dq_pipelines(dq_desc: tma.tensor_descriptor, DTYPE: gl.constexpr, QUERIES: gl.constexpr) -> DqPipelines:
    return DqPipelines(
        create_pipeline(DTYPE, [2, QUERIES, KEYS], tile_layout(16, KEYS), 2, 2),
        create_pipeline(gl.float32, [1, SUM_ROWS, 128], gl.constexpr(dq_desc.layout), 1, 1),
    )


@gluon.jit
def store_ds(reduction: DqPipelines, i: gl.tensor, ds: gl.tensor, WARPGROUP: gl.constexpr) -> None:
    """Write this warpgroup's half of step i's dS to shared memory."""
    reduction.ds.wait(i - 1)  # by then the slot is free; step 0 passes at once
    reduction.ds.tile(i).slice(WARPGROUP * WARPGROUP_ROWS, WARPGROUP_ROWS, dim=1).store(ds.permute((1, 0)))


@gluon.jit
def end_step(reduction: DqPipelines, i: gl.tensor, k: gl.shared_memory_descriptor, WARPGROUP: gl.constexpr) -> None:
    """Commit this step's dS, after computing the previous step's dQ if it is this warpgroup's turn."""
    if (i & 1 == WARPGROUP) & (i > 0):
        finish_dq(reduction, i - 1, start_dq(reduction, i - 1, k))
    else:
        fence_async_shared()
    reduction.ds.commit(i)


@gluon.jit
def end_last_step(
    reduction: DqPipelines, steps: gl.tensor, k: gl.shared_memory_descriptor, WARPGROUP: gl.constexpr
) -> None:
    """Compute the last step's dQ, if it is this warpgroup's turn."""
    if (steps & 1 == WARPGROUP) & (steps > 0):
        reduction.ds.wait(steps - 1)
        finish_dq(reduction, steps - 1, start_dq(reduction, steps - 1, k))


@gluon.jit
def start_dq(reduction: DqPipelines, i: gl.tensor, k: gl.shared_memory_descriptor) -> gl.tensor:
    """Start dS @ K for step i."""
    ds = reduction.ds.tile(i)
    QUERIES: gl.constexpr = ds.shape[0]
    WIDTH: gl.constexpr = k.shape[1]
    unused = gl.zeros([QUERIES, WIDTH], gl.float32, accumulator_layout(WIDTH))
    return warpgroup_mma(ds, k, unused, use_acc=False, is_async=True)


@gluon.jit
def finish_dq(reduction: DqPipelines, i: gl.tensor, pending: gl.tensor) -> None:
    """Hand step i's dQ to the warp that adds it up. The fence covers the dS that was stored before, too."""
    reduction.dq.acquire(i)
    dq = warpgroup_mma_wait(0, deps=[pending])
    # In register order, which stores without bank conflicts; `postprocess` undoes it.
    if dq.shape[1] == 64:
        dq = dq.reshape([2, 4, 2, 8, 8, 4, 2]).permute([0, 1, 4, 3, 5, 2, 6])
    else:
        dq = dq.reshape([4, 2, 8, 2, 8, 4, 2]).permute([3, 0, 4, 2, 5, 1, 6])
    reduction.dq.tile(0).store(dq.reshape([SUM_ROWS, 128]))
    fence_async_shared()
    reduction.dq.commit(0)


@gluon.jit
def reduce_dq(
    dq_desc: tma.tensor_descriptor,
    reduction: DqPipelines,
    schedule: Schedule,
    query_blocks: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    """Run the warp that adds each step's dQ to the sum."""
    if reduction is not None:
        for i in range(schedule.steps):
            block, head = block_and_head(schedule, i, GROUP)
            reduction.dq.wait(i)
            tma_add(dq_desc, [(head * query_blocks + block) * SUM_ROWS, 0], reduction.dq.tile(0))
            tma.store_wait(0)
            reduction.dq.release(0)
