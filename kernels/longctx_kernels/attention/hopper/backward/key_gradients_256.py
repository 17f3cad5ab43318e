"""dK and dV in one kernel at head dims from 136 to 256, where a warpgroup's registers hold only one of them.

A program owns 64 keys, and goes through the queries that see them. One warpgroup computes P and dV. It hands P in 16
bits through shared memory to the other, which computes dP, dS and dK. Scores are transposed, so that P and dS feed
their products from registers.

The two take turns to start a product, in the order scores, dP, dV, dK, so that one's product runs while the other works
on its last result.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.backward.row_stats import RowStats, load_columns
from longctx_kernels.attention.hopper.backward.schedule import Schedule, block_and_head, plan_schedule, report_position
from longctx_kernels.attention.hopper.compat import tma_load
from longctx_kernels.attention.hopper.jobs import kv_heads_together
from longctx_kernels.attention.hopper.pipeline import Pipeline, create_pipeline
from longctx_kernels.attention.hopper.scores import (
    apply_mask,
    apply_selection,
    apply_softcap,
    row_numbers,
    score_scales,
)
from longctx_kernels.attention.hopper.tiles import (
    LAUNCH_OPTIONS,
    accumulator,
    accumulator_layout,
    allocate_vectors,
    create_tile_pipeline,
    float32_descriptor,
    from_pairs,
    load_tile,
    opaque_zero,
    operand,
    store_rows,
    tile_descriptor,
    tile_width,
    to_pairs,
)
from longctx_kernels.attention.spans import queries_of_keys
from longctx_kernels.attention.sparse.bits import Bits, bits_of_keys, words_of_keys
from longctx_kernels.runtime import cdiv

KEYS = gl.constexpr(64)
QUERIES = gl.constexpr(64)  # in a step
STAGES = gl.constexpr(2)
_SLICE = gl.constexpr(64)  # dims
_HELD_SLICES = gl.constexpr(3)  # of K or of V, as many as the registers have room for
_VALUES, _KEYS = gl.constexpr(10), gl.constexpr(11)  # each warpgroup's named barrier; Triton's own are below these


def key_gradients_256(problem: Problem, d_out: Tensor, stats: RowStats) -> tuple[Tensor, Tensor]:
    """Return dK and dV. TMA must be able to address q, k, v and `d_out`."""
    q, k, v = problem.q, problem.k, problem.v
    (tokens, heads, dim), (keys, kv_heads, value_dim) = q.shape, v.shape
    dk, dv = k.new_empty(k.shape), v.new_empty(v.shape)
    key_tiles = cdiv(keys, KEYS.value)
    together = kv_heads_together(key_tiles, kv_heads, q.device)
    _key_gradients_256[key_tiles * together, kv_heads // together](
        *(tile_descriptor(t, KEYS.value, tile_width(t)) for t in (q, k, v, d_out)),
        float32_descriptor(stats.lse, [QUERIES.value]), float32_descriptor(stats.minus_delta, [QUERIES.value]), dk, dv,
        *queries_of_keys(problem.lo, problem.hi, key_tiles * KEYS.value), bits_of_keys(problem),
        None if problem.deterministic else problem.lo.new_zeros(kv_heads, key_tiles),
        *score_scales(problem), problem.scale, cdiv(tokens, QUERIES.value), keys, together, heads // kv_heads, dim,
        value_dim, **LAUNCH_OPTIONS,
    )  # fmt: skip
    return dk, dv


class Pipelines(NamedTuple):
    k: Pipeline  # one item
    v: Pipeline
    q: Pipeline  # only the dK warpgroup releases it, since that cannot finish a step before the other has read Q
    do: Pipeline
    weights: Pipeline  # P in pairs, times the softcap's slope if there is one
    lse: gl.shared_memory_descriptor  # arrives with q
    minus_delta: gl.shared_memory_descriptor  # arrives with do


@gluon.jit(do_not_specialize=["query_blocks", "keys", "together"])
def _key_gradients_256(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    do_desc: tma.tensor_descriptor, lse_desc: tma.tensor_descriptor, delta_desc: tma.tensor_descriptor,
    dk_ptr: gl.tensor, dv_ptr: gl.tensor, q_lo_ptr: gl.tensor, q_hi_ptr: gl.tensor, bits: Bits,
    position_ptr: gl.tensor,
    inner_scale: gl.tensor, scale: gl.float32, dk_scale: gl.float32, query_blocks: gl.int32, keys: gl.int32,
    together: gl.int32, GROUP: gl.constexpr, DIM: gl.constexpr, VALUE_DIM: gl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head = gl.program_id(0) // together, gl.program_id(1) * together + gl.program_id(0) % together
    if position_ptr is not None:
        position_ptr += kv_head * gl.cdiv(keys, KEYS) + tile
    schedule = plan_schedule(tile * KEYS, kv_head, q_lo_ptr, q_hi_ptr, position_ptr, GROUP, QUERIES, KEYS)
    pipelines = Pipelines(
        create_tile_pipeline(k_desc, 1, 1),
        create_tile_pipeline(v_desc, 1, 1),
        create_tile_pipeline(q_desc, STAGES, 1),
        create_tile_pipeline(do_desc, STAGES, 2),
        create_pipeline(gl.int32, [STAGES, 4, 512], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]), 1, 1),
        allocate_vectors(lse_desc, STAGES),
        allocate_vectors(delta_desc, STAGES),
    )
    fence_async_shared()
    sizes, sources = (keys, gl.num_programs(1) * together), (q_desc, k_desc, v_desc, do_desc, lse_desc, delta_desc)
    scales, masks = (inner_scale, scale), (q_lo_ptr, q_hi_ptr, bits)
    gl.warp_specialize(
        [
            (_key_gradient, (dk_ptr, sizes, dk_scale, pipelines, schedule, DIM)),
            (_value_gradient, (dv_ptr, masks, sizes, scales, pipelines, schedule, GROUP, VALUE_DIM)),
            (_load, (sources, position_ptr, pipelines, schedule, query_blocks, GROUP)),
        ],
        [4, 1],  # warps, and registers a thread, of all but the first role
        [240, 24],
    )
    for i in gl.static_range(5):  # the others are plain buffers
        pipelines[i].close()


@gluon.jit
def _load(
    sources: gl.tuple, position_ptr: gl.tensor, pipelines: Pipelines, schedule: Schedule, query_blocks: gl.tensor,
    GROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Run the loader warp: K and V once, then Q, dO and their row statistics for each step."""
    q_desc, k_desc, v_desc, do_desc, lse_desc, delta_desc = sources
    load_tile(pipelines.k, 0, k_desc, schedule.kv_head, schedule.first_key)
    load_tile(pipelines.v, 0, v_desc, schedule.kv_head, schedule.first_key)
    for i in range(schedule.steps):
        block, head = block_and_head(schedule, i, GROUP)
        padded_row = (head * query_blocks + block) * QUERIES
        arrival = load_tile(pipelines.q, i, q_desc, head, block * QUERIES, lse_desc.block_type.nbytes)
        tma_load(lse_desc, [padded_row], arrival, pipelines.lse.index(pipelines.q.slot(i)))
        arrival = load_tile(pipelines.do, i, do_desc, head, block * QUERIES, delta_desc.block_type.nbytes)
        tma_load(delta_desc, [padded_row], arrival, pipelines.minus_delta.index(pipelines.do.slot(i)))
        report_position(position_ptr, schedule, i, GROUP)


@gluon.jit
def _value_gradient(
    dv_ptr: gl.tensor, masks: gl.tuple, sizes: gl.tuple, scales: gl.tuple,
    pipelines: Pipelines, schedule: Schedule, GROUP: gl.constexpr, VALUE_DIM: gl.constexpr,
) -> None:  # fmt: skip
    """Run the warpgroup that computes P and dV."""
    keys, kv_heads = sizes
    # A softcap or a selection needs the registers of one slice.
    held = _hold(pipelines.k, pipelines, _HELD_SLICES if scales[0] is None and masks[2] is None else _HELD_SLICES - 1)
    context = (held, masks, scales, pipelines, schedule)
    dv = _value_steps(0, schedule.unmasked_start, accumulator(pipelines.do.tiles.shape[2]), context, GROUP, True)
    dv = _value_steps(schedule.unmasked_start, schedule.unmasked_stop, dv, context, GROUP, False)
    dv = _value_steps(schedule.unmasked_stop, schedule.steps, dv, context, GROUP, True)
    _wait_for_turn(_VALUES)  # takes the last one that was passed, so that the barrier ends as it began
    store_rows(dv_ptr, dv, schedule.first_key, keys, schedule.kv_head, kv_heads, VALUE_DIM)


@gluon.jit
def _value_steps(
    start: gl.tensor, stop: gl.tensor, dv: gl.tensor, context: gl.tuple, GROUP: gl.constexpr, MASKED: gl.constexpr
) -> gl.tensor:
    held, masks, scales, pipelines, schedule = context
    inner_scale, scale = scales
    q_lo_ptr, q_hi_ptr, bits = masks
    own_keys = row_numbers(schedule.first_key, QUERIES)
    if MASKED:
        q_lo, q_hi = gl.load(q_lo_ptr + own_keys), gl.load(q_hi_ptr + own_keys)
    for i in range(start, stop):
        if bits is not None:
            words = words_of_keys(bits, own_keys, block_and_head(schedule, i, GROUP)[0] * QUERIES, QUERIES)
        k, q, do = pipelines.k.tiles.index(opaque_zero(i)), pipelines.q.tile(i), pipelines.do.tile(i)
        pipelines.q.wait(i)
        _wait_for_turn(_VALUES)
        scores = _start_held_matmul(held, k, q, accumulator(QUERIES), False)
        _pass_turn(_KEYS)
        pipelines.do.wait(i)
        pipelines.weights.acquire(i)
        lse = load_columns(pipelines.lse.index(pipelines.q.slot(i)))
        capped = apply_softcap(warpgroup_mma_wait(0, deps=[scores]), inner_scale)
        p = gl.exp2(capped * scale - lse)
        if MASKED:
            p = apply_mask(p, q_lo, q_hi, (schedule.last_block - i // GROUP) * QUERIES, 0.0)
        if bits is not None:
            p = apply_selection(p, words, 0.0)
        pairs = to_pairs(p, do.dtype)
        p_operand = operand(from_pairs(pairs, do.dtype), do.dtype, dv.shape[1])
        if inner_scale is not None:
            pairs = to_pairs(p * (1.0 - capped * capped), do.dtype)
        _store_pairs(pipelines.weights.tile(i), pairs)
        pipelines.weights.commit(i)
        _wait_for_turn(_VALUES)
        dv = warpgroup_mma(p_operand, do, dv, is_async=True)
        _pass_turn(_KEYS)
        dv, p_operand = warpgroup_mma_wait(0, deps=[dv, p_operand])
        pipelines.do.release(i)
    return dv


@gluon.jit
def _key_gradient(
    dk_ptr: gl.tensor, sizes: gl.tuple, dk_scale: gl.tensor, pipelines: Pipelines, schedule: Schedule, DIM: gl.constexpr
) -> None:
    """Run the warpgroup that computes dS and dK. dP's accumulator starts at -delta."""
    keys, kv_heads = sizes
    held, dk = _hold(pipelines.v, pipelines, _HELD_SLICES), accumulator(pipelines.q.tiles.shape[2])
    _pass_turn(_VALUES)
    for i in range(schedule.steps):
        v, q, do = pipelines.v.tiles.index(opaque_zero(i)), pipelines.q.tile(i), pipelines.do.tile(i)
        pipelines.do.wait(i)
        minus_delta = load_columns(pipelines.minus_delta.index(pipelines.do.slot(i)))
        _wait_for_turn(_KEYS)
        dp = _start_held_matmul(held, v, do, minus_delta.broadcast_to(KEYS, QUERIES), True)
        _pass_turn(_VALUES)
        pipelines.q.wait(i)
        pipelines.weights.wait(i)
        p = from_pairs(_load_pairs(pipelines.weights.tile(i)), q.dtype)
        p = gl.convert_layout(p, accumulator_layout(QUERIES), assert_trivial=True).to(gl.float32)
        pairs = to_pairs(p * warpgroup_mma_wait(0, deps=[dp]), q.dtype)  # opaque, so it stays ahead of the turn
        ds = operand(from_pairs(pairs, q.dtype), q.dtype, dk.shape[1])
        _wait_for_turn(_KEYS)
        dk = warpgroup_mma(ds, q, dk, is_async=True)
        _pass_turn(_VALUES)
        pipelines.do.release(i)
        pipelines.weights.release(i)
        dk, ds = warpgroup_mma_wait(0, deps=[dk, ds])
        pipelines.q.release(i)
    store_rows(dk_ptr, dk * dk_scale, schedule.first_key, keys, schedule.kv_head, kv_heads, DIM)


@gluon.jit
def _hold(source: Pipeline, pipelines: Pipelines, MOST: gl.constexpr) -> tuple:
    """Wait for K or V, and return its first slices of dims in registers, where each step need not read them again.

    Only tiles that are 256 wide throughout are held. When dK is 64 wide, ptxas overwrites the held registers with dS.
    """
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(QUERIES), 2)
    SLICES: gl.constexpr = MOST if pipelines.k.tiles.shape[2] == pipelines.v.tiles.shape[2] else 0
    source.wait(0)
    held = ()
    for n in gl.static_range(SLICES):
        held += (source.tiles.index(0).slice(n * _SLICE, _SLICE, dim=1).load(LAYOUT),)  # type: ignore[assignment]
    return held


@gluon.jit
def _start_held_matmul(
    held: gl.tuple, rows: gl.shared_memory_descriptor, columns: gl.shared_memory_descriptor, initial: gl.tensor,
    ADD: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Start rows @ columns.T, on top of `initial` if ADD. The first slices of `rows` are `held` in registers."""
    SLICES: gl.constexpr = rows.shape[1] // _SLICE
    products = initial
    for n in gl.static_range(SLICES):
        right = columns.slice(n * _SLICE, _SLICE, dim=1).permute((1, 0))
        if n < len(held):
            products = warpgroup_mma(held[n], right, products, use_acc=ADD or n > 0, is_async=True)
        else:
            left = rows.slice(n * _SLICE, _SLICE, dim=1)
            products = warpgroup_mma(left, right, products, use_acc=ADD or n > 0, is_async=True)
    return products


@gluon.jit
def _wait_for_turn(OWN_BARRIER: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_barrier_instruction("sync", OWN_BARRIER), "=r", [], gl.int32, False, 1)


@gluon.jit
def _pass_turn(OTHERS_BARRIER: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_barrier_instruction("arrive", OTHERS_BARRIER), "=r", [], gl.int32, False, 1)


@gluon.constexpr_function
def _barrier_instruction(operation: str, barrier: int) -> str:
    return f"bar.{operation} {barrier}, 256;"


@gluon.jit
def _store_pairs(buffer: gl.shared_memory_descriptor, pairs: gl.tensor) -> None:
    """Store [64, 32] pairs in register order, which takes 16-byte accesses without bank conflicts."""
    buffer.store(pairs.reshape([4, 2, 8, 4, 2, 4]).permute([3, 0, 2, 5, 4, 1]).reshape([4, 512]))


@gluon.jit
def _load_pairs(buffer: gl.shared_memory_descriptor) -> gl.tensor:
    """Return what `_store_pairs` stored, with each number in the same thread and register of this warpgroup."""
    pairs = buffer.load(gl.BlockedLayout([1, 4], [1, 32], [1, 4], [1, 0]))
    return pairs.reshape([4, 4, 8, 4, 2, 2]).permute([1, 5, 2, 0, 4, 3]).reshape([KEYS, QUERIES // 2])
