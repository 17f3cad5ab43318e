"""The key kernel, which computes dK, dV or both, and with both on request dQ as well.

A program owns 128 keys, 64 to each of two warpgroups, and goes through the queries that see them, for every query head
of the group. Its steps are in `key_steps.py`.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.backward import dq_reduce
from longctx_kernels.attention.hopper.backward.key_steps import run_steps
from longctx_kernels.attention.hopper.backward.operands import Operands, allocate_originals, load_operand
from longctx_kernels.attention.hopper.backward.row_stats import RowStats, block_queries
from longctx_kernels.attention.hopper.backward.schedule import (
    KEYS,
    Schedule,
    block_and_head,
    plan_schedule,
    report_position,
)
from longctx_kernels.attention.hopper.compat import tma_load
from longctx_kernels.attention.hopper.jobs import kv_heads_together
from longctx_kernels.attention.hopper.pipeline import Pipeline
from longctx_kernels.attention.hopper.quantize import scales_of_head
from longctx_kernels.attention.hopper.scores import score_scales
from longctx_kernels.attention.hopper.tiles import (
    LAUNCH_OPTIONS,
    WARPGROUP_ROWS,
    accumulator,
    accumulator_layout,
    allocate_vectors,
    create_tile_pipeline,
    float32_descriptor,
    load_tile,
    store_rows,
    tile_descriptor,
    tile_width,
)
from longctx_kernels.attention.spans import queries_of_keys
from longctx_kernels.attention.sparse.bits import Bits, bits_of_keys
from longctx_kernels.runtime import cdiv

STAGES = gl.constexpr(2)


def key_gradients(
    problem: Problem, d_out: Tensor, operands: Operands, stats: RowStats, dk: Tensor | None, dv: Tensor | None
) -> None:
    """Write those of `dk` and `dv` that are given, and add to `stats.dq` if there is one."""
    q, k, v = problem.q, problem.k, problem.v
    (tokens, heads, dim), (keys, kv_heads, value_dim) = q.shape, v.shape
    width, value_width = tile_width(q), tile_width(v)
    widest = max(width, value_width)
    if stats.dq is not None:
        width = value_width = widest
    queries, key_tiles = block_queries(widest), cdiv(keys, KEYS.value)
    together = kv_heads_together(key_tiles, kv_heads, q.device)
    originals = (
        tile_descriptor(q, queries, width) if problem.fp8 and dk is not None else None,
        tile_descriptor(k, KEYS.value, width) if problem.fp8 and stats.dq is not None else None,
        tile_descriptor(d_out, queries, value_width) if problem.fp8 and dk is not None and dv is not None else None,
    )
    q_scales, _, _, do_scales = operands.scales
    query_scales = [  # with larger blocks, shared memory has no room for them
        float32_descriptor(scales.flatten(), [queries]) if scales is not None and queries == 64 else None
        for scales in (q_scales, do_scales)
    ]
    _key_gradients[key_tiles * together, kv_heads // together](
        tile_descriptor(operands.q, queries, width), tile_descriptor(operands.k, KEYS.value, width),
        None if dk is None else tile_descriptor(operands.v, KEYS.value, value_width),
        tile_descriptor(d_out if dk is None else operands.d_out, queries, value_width), *originals, *operands.scales,
        *query_scales, float32_descriptor(stats.lse, [queries]), float32_descriptor(stats.minus_delta, [queries]),
        None if stats.dq is None else float32_descriptor(stats.dq, [dq_reduce.SUM_ROWS.value, 128]), dk, dv,
        *queries_of_keys(problem.lo, problem.hi, key_tiles * KEYS.value), bits_of_keys(problem),
        None if problem.deterministic else problem.lo.new_zeros(kv_heads, key_tiles),
        *score_scales(problem), problem.scale, cdiv(tokens, queries), keys, together, heads // kv_heads, dim,
        value_dim, **LAUNCH_OPTIONS,
    )  # fmt: skip


class Pipelines(NamedTuple):
    k: Pipeline  # one item
    v: Any  # a Pipeline, or None without dK
    q: Pipeline
    do: Pipeline
    lse: gl.shared_memory_descriptor  # arrives with q
    minus_delta: gl.shared_memory_descriptor  # arrives with do
    reduction: Any  # DqPipelines, or None without dQ
    q_originals: Any  # buffers, or None; each arrives with its 8-bit tile
    k_originals: Any
    do_originals: Any
    q_scales: Any
    do_scales: Any


@gluon.jit(do_not_specialize=["query_blocks", "keys", "together"])
def _key_gradients(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    do_desc: tma.tensor_descriptor, original_q_desc: tma.tensor_descriptor, original_k_desc: tma.tensor_descriptor,
    original_do_desc: tma.tensor_descriptor, q_scales_ptr: gl.tensor, k_scales_ptr: gl.tensor, v_scales_ptr: gl.tensor,
    do_scales_ptr: gl.tensor, q_scales_desc: tma.tensor_descriptor, do_scales_desc: tma.tensor_descriptor,
    lse_desc: tma.tensor_descriptor, delta_desc: tma.tensor_descriptor,
    dq_desc: tma.tensor_descriptor, dk_ptr: gl.tensor, dv_ptr: gl.tensor, q_lo_ptr: gl.tensor, q_hi_ptr: gl.tensor,
    bits: Bits, position_ptr: gl.tensor,
    inner_scale: gl.tensor, scale: gl.float32, dk_scale: gl.float32, query_blocks: gl.int32,
    keys: gl.int32, together: gl.int32, GROUP: gl.constexpr, DIM: gl.constexpr, VALUE_DIM: gl.constexpr,
) -> None:  # fmt: skip
    QUERIES: gl.constexpr = q_desc.block_type.shape[1]
    # With K and V at their widest, shared memory has room for only three more tiles.
    DO_STAGES: gl.constexpr = 1 if dv_ptr is None and DIM > 128 and VALUE_DIM > 128 else STAGES
    tile, kv_head = gl.program_id(0) // together, gl.program_id(1) * together + gl.program_id(0) % together
    if position_ptr is not None:
        position_ptr += kv_head * gl.cdiv(keys, KEYS) + tile
    schedule = plan_schedule(tile * KEYS, kv_head, q_lo_ptr, q_hi_ptr, position_ptr, GROUP, QUERIES, KEYS)
    pipelines = Pipelines(
        create_tile_pipeline(k_desc, 1, 2),
        None if v_desc is None else create_tile_pipeline(v_desc, 1, 2),
        create_tile_pipeline(q_desc, STAGES, 2),
        create_tile_pipeline(do_desc, DO_STAGES, 2),
        allocate_vectors(lse_desc, STAGES),
        allocate_vectors(delta_desc, DO_STAGES),
        None if dq_desc is None else dq_reduce.create_dq_pipelines(dq_desc, dk_ptr.dtype.element_ty, QUERIES),
        None if original_q_desc is None else allocate_originals(original_q_desc, STAGES),
        None if original_k_desc is None else allocate_originals(original_k_desc, 1),
        None if original_do_desc is None else allocate_originals(original_do_desc, DO_STAGES),
        None if q_scales_desc is None else allocate_vectors(q_scales_desc, STAGES),
        None if do_scales_desc is None else allocate_vectors(do_scales_desc, DO_STAGES),
    )
    fence_async_shared()
    pointers = (dk_ptr, dv_ptr, q_lo_ptr, q_hi_ptr, bits, q_scales_ptr, k_scales_ptr, v_scales_ptr, do_scales_ptr)
    scales, sizes = (inner_scale, scale, dk_scale), (query_blocks * QUERIES, keys, gl.num_programs(1) * together)
    sources = (
        (q_desc, k_desc, v_desc, do_desc),
        (original_q_desc, original_k_desc, original_do_desc),
        (lse_desc, delta_desc, q_scales_desc, do_scales_desc),
    )
    gl.warp_specialize(
        [
            (_compute, (pointers, sizes, scales, pipelines, schedule, GROUP, DIM, VALUE_DIM, 0)),
            (_compute, (pointers, sizes, scales, pipelines, schedule, GROUP, DIM, VALUE_DIM, 1)),
            (_load, (sources, position_ptr, pipelines, schedule, query_blocks, GROUP)),
            (dq_reduce.reduce_dq, (dq_desc, pipelines.reduction, schedule, query_blocks, GROUP)),
        ],
        [4, 1, 1],  # warps, and registers a thread, of all but the first role
        [240, 24, 24],
    )
    for i in gl.static_range(4):  # the others are plain buffers
        if pipelines[i] is not None:
            pipelines[i].close()
    if pipelines.reduction is not None:
        pipelines.reduction.ds.close()
        pipelines.reduction.dq.close()


@gluon.jit
def _load(
    sources: gl.tuple, position_ptr: gl.tensor, pipelines: Pipelines, schedule: Schedule, query_blocks: gl.tensor,
    GROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Run the loader warp: K and V once, then Q, dO and their row statistics for each step."""
    q_desc, k_desc, v_desc, do_desc = sources[0]
    original_q_desc, original_k_desc, original_do_desc = sources[1]
    lse_desc, delta_desc, q_scales_desc, do_scales_desc = sources[2]
    QUERIES: gl.constexpr = q_desc.block_type.shape[1]
    MORE_BYTES: gl.constexpr = 4 * QUERIES * (1 if q_scales_desc is None else 2)
    load_operand(pipelines.k, pipelines.k_originals, 0, k_desc, original_k_desc, schedule.kv_head, schedule.first_key)
    if v_desc is not None:
        load_tile(pipelines.v, 0, v_desc, schedule.kv_head, schedule.first_key)
    for i in range(schedule.steps):
        block, head = block_and_head(schedule, i, GROUP)
        first, padded_row = block * QUERIES, (head * query_blocks + block) * QUERIES
        arrival = load_operand(pipelines.q, pipelines.q_originals, i, q_desc, original_q_desc, head, first, MORE_BYTES)
        tma_load(lse_desc, [padded_row], arrival, pipelines.lse.index(pipelines.q.slot(i)))
        if q_scales_desc is not None:
            first_scale = scales_of_head(first, head, query_blocks * QUERIES)
            tma_load(q_scales_desc, [first_scale], arrival, pipelines.q_scales.index(pipelines.q.slot(i)))
        arrival = load_operand(
            pipelines.do, pipelines.do_originals, i, do_desc, original_do_desc, head, first, MORE_BYTES
        )
        tma_load(delta_desc, [padded_row], arrival, pipelines.minus_delta.index(pipelines.do.slot(i)))
        if do_scales_desc is not None:
            tma_load(do_scales_desc, [first_scale], arrival, pipelines.do_scales.index(pipelines.do.slot(i)))
        report_position(position_ptr, schedule, i, GROUP)


@gluon.jit
def _compute(
    pointers: gl.tuple, sizes: gl.tuple, scales: gl.tuple, pipelines: Pipelines, schedule: Schedule,
    GROUP: gl.constexpr, DIM: gl.constexpr, VALUE_DIM: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Run one warpgroup, and store its keys' gradients."""
    dk_ptr, dv_ptr, q_lo_ptr, q_hi_ptr, bits, q_scales_ptr, k_scales_ptr, v_scales_ptr, do_scales_ptr = pointers
    tokens, keys, kv_heads = sizes
    inner_scale, scale, dk_scale = scales
    first_key = schedule.first_key + WARPGROUP * WARPGROUP_ROWS
    own_keys = first_key + gl.arange(
        0, WARPGROUP_ROWS, gl.SliceLayout(1, accumulator_layout(pipelines.q.tiles.shape[1]))
    )
    if k_scales_ptr is None:
        quant_scales: gl.constexpr = None
    else:
        k_scales = gl.load(scales_of_head(k_scales_ptr, schedule.kv_head, keys) + own_keys)
        v_scales = gl.load(scales_of_head(v_scales_ptr, schedule.kv_head, keys) + own_keys)
        quant_scales = (k_scales, v_scales, q_scales_ptr, do_scales_ptr, tokens)
    context = (
        gl.load(q_lo_ptr + own_keys),
        gl.load(q_hi_ptr + own_keys),
        pipelines,
        schedule,
        inner_scale,
        scale,
        quant_scales,
        (bits, own_keys),
    )
    dk, dv = accumulator(pipelines.q.tiles.shape[2]), accumulator(pipelines.do.tiles.shape[2])
    pipelines.k.wait(0)
    if dk_ptr is not None:
        pipelines.v.wait(0)

    dk, dv = run_steps(dk, dv, context, GROUP, WARPGROUP, dv_ptr is not None)

    if pipelines.reduction is not None:
        k = pipelines.k.tile(0) if pipelines.k_originals is None else pipelines.k_originals.index(0)
        dq_reduce.end_last_step(pipelines.reduction, schedule.steps, k, WARPGROUP)
    if dk_ptr is not None:
        store_rows(dk_ptr, dk * dk_scale, first_key, keys, schedule.kv_head, kv_heads, DIM)
    if dv_ptr is not None:
        store_rows(dv_ptr, dv, first_key, keys, schedule.kv_head, kv_heads, VALUE_DIM)
