"""The wide backward's first kernel, which writes a panel's attention weights P, and dS, to the scratch buffer.

It is persistent. A job is a tile of 128 queries and 256 keys: Q @ K.T gives P, and then dO @ V.T gives dS.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.backward.row_stats import RowStats, thread_order
from longctx_kernels.attention.hopper.compat import tma_load, tma_store, warpgroup_barrier
from longctx_kernels.attention.hopper.jobs import (
    create_job_pipeline,
    persistent_programs,
    receive_record,
    record_field,
    send_job,
)
from longctx_kernels.attention.hopper.pipeline import Pipeline
from longctx_kernels.attention.hopper.scores import apply_mask, apply_softcap, score_scales
from longctx_kernels.attention.hopper.tiles import (
    LAUNCH_OPTIONS,
    WARPGROUP_ROWS,
    accumulator,
    accumulator_layout,
    create_tile_pipeline,
    from_pairs,
    load_rows,
    opaque_zero,
    tile_descriptor,
    tile_layout,
    to_pairs,
)
from longctx_kernels.attention.hopper.wide.panels import (
    BLOCK,
    MOST_ROW_TILES,
    STAGES,
    TILE_COLUMNS,
    TILE_ROWS,
    Panel,
    block_of_p,
    blocks_of_p,
    keys_seen,
)
from longctx_kernels.runtime import cdiv

BAND = gl.constexpr(32)  # row tiles that pass the keys together, so that their Q and dO stay in L2
_QUARTERS = gl.constexpr(TILE_COLUMNS.value // BLOCK.value)


def weights_launcher(
    problem: Problem, d_out: Tensor, stats: RowStats, scratch: TensorDescriptor, shape: tuple[int, int, int]
) -> Callable[[Tensor, int, int], None]:
    """Return a function that launches the kernel, given the job counters and a panel's first query and head."""
    q, k, v = problem.q, problem.k, problem.v
    tokens, heads, _ = q.shape
    rows, columns, inner = TILE_ROWS.value, TILE_COLUMNS.value, BLOCK.value
    return functools.partial(
        _write_weights[(persistent_programs(problem),)], tile_descriptor(q, rows, inner),
        tile_descriptor(k, columns, inner), tile_descriptor(d_out, rows, inner), tile_descriptor(v, columns, inner),
        scratch, stats.lse, stats.minus_delta, problem.lo, problem.hi, *score_scales(problem), tokens,
        len(stats.lse) // heads, cdiv(q.shape[2], inner), cdiv(v.shape[2], inner), heads // k.shape[1], *shape,
        **LAUNCH_OPTIONS,
    )  # fmt: skip


class Tile(NamedTuple):
    """A job. A `first_row` of -1 says that there are no more."""

    first_row: gl.tensor
    head: gl.tensor
    first_key: gl.tensor
    masked: gl.tensor


class Pipelines(NamedTuple):
    rows: Pipeline  # a chunk of the dims of Q or of dO
    columns: gl.shared_memory_descriptor  # the same dims of K or of V, which arrive with it
    jobs: Pipeline
    staging: gl.shared_memory_descriptor  # two blocks for each warpgroup, on their way to the scratch buffer


@gluon.jit(do_not_specialize=["tokens", "padded_tokens", "queries", "heads", "key_blocks", "first_query", "first_head"])
def _write_weights(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, do_desc: tma.tensor_descriptor,
    v_desc: tma.tensor_descriptor, scratch_desc: tma.tensor_descriptor, lse_ptr: gl.tensor, minus_delta_ptr: gl.tensor,
    lo_ptr: gl.tensor, hi_ptr: gl.tensor, inner_scale: gl.tensor, scale: gl.float32, tokens: gl.int32,
    padded_tokens: gl.int32, KEY_STEPS: gl.constexpr, VALUE_STEPS: gl.constexpr, GROUP: gl.constexpr, queries: gl.int32,
    heads: gl.int32, key_blocks: gl.int32, counters_ptr: gl.tensor, first_query: gl.int32, first_head: gl.int32,
) -> None:  # fmt: skip
    panel = Panel(first_query, queries, first_head, heads, key_blocks)
    gl.store(counters_ptr + 1, 0)
    pipelines = Pipelines(
        create_tile_pipeline(q_desc, STAGES, 2),
        gl.allocate_shared_memory(k_desc.dtype, [STAGES, TILE_COLUMNS, BLOCK], tile_layout(16, BLOCK)),
        create_job_pipeline(2),
        gl.allocate_shared_memory(k_desc.dtype, [4, BLOCK, BLOCK], tile_layout(16, BLOCK)),
    )
    fence_async_shared()
    context = (scratch_desc, lse_ptr, minus_delta_ptr, lo_ptr, hi_ptr, tokens, padded_tokens)
    scales, sources = (inner_scale, scale), (q_desc, k_desc, do_desc, v_desc, lo_ptr, hi_ptr, counters_ptr)
    gl.warp_specialize(
        [
            (_compute, (context, scales, pipelines, panel, KEY_STEPS, VALUE_STEPS, 0)),
            (_compute, (context, scales, pipelines, panel, KEY_STEPS, VALUE_STEPS, 1)),
            (_load, (sources, pipelines, panel, tokens, KEY_STEPS, VALUE_STEPS, GROUP)),
        ],
        [4, 1],  # warps, and registers a thread, of all but the first role
        [232, 40],
    )
    pipelines.rows.close()
    pipelines.jobs.close()


@gluon.jit
def _load(
    sources: gl.tuple, pipelines: Pipelines, panel: Panel, tokens: gl.tensor, KEY_STEPS: gl.constexpr,
    VALUE_STEPS: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Take job numbers from the counter. Each row tile has as many as the longest needs, and skips the surplus."""
    q_desc, k_desc, do_desc, v_desc, lo_ptr, hi_ptr, counters_ptr = sources
    row_tiles = panel.heads * panel.queries // TILE_ROWS
    offsets = gl.arange(0, MOST_ROW_TILES, gl.BlockedLayout([1], [32], [1], [0])) * TILE_ROWS
    starts, stops = keys_seen(lo_ptr, hi_ptr, panel.first_query + offsets % panel.queries, tokens)
    key_tiles = gl.max(gl.cdiv(stops, TILE_COLUMNS) - starts // TILE_COLUMNS, 0)
    number, sent = gl.program_id(0), 0
    while number < row_tiles * key_tiles:
        band_start, in_band = number // (BAND * key_tiles) * BAND, number % (BAND * key_tiles)
        band_size = gl.minimum(row_tiles - band_start, BAND)
        row_tile = band_start + in_band % band_size
        first_row = panel.first_query + row_tile // panel.heads * TILE_ROWS
        head = panel.first_head + row_tile % panel.heads
        start, stop = keys_seen(lo_ptr, hi_ptr, first_row, tokens)
        first_key = (start // TILE_COLUMNS + in_band // band_size) * TILE_COLUMNS
        number = gl.num_programs(0) + gl.atomic_add(counters_ptr, 1, sem="relaxed")
        if first_key < stop:
            last_lo = gl.load(lo_ptr + gl.minimum(first_row + TILE_ROWS, tokens) - 1)
            masked = (first_key < last_lo) | (first_key + TILE_COLUMNS > gl.load(hi_ptr + first_row))
            tile = Tile(first_row, head, first_key, masked.to(gl.int32))
            pipelines.jobs.acquire(sent)
            send_job(pipelines.jobs, sent, tile)
            item = sent * (KEY_STEPS + VALUE_STEPS)
            _load_factors(pipelines, item, q_desc, k_desc, tile, KEY_STEPS, GROUP)
            _load_factors(pipelines, item + KEY_STEPS, do_desc, v_desc, tile, VALUE_STEPS, GROUP)
            sent += 1
    pipelines.jobs.acquire(sent)
    send_job(pipelines.jobs, sent, Tile(-1, 0, 0, 0))


@gluon.jit
def _load_factors(
    pipelines: Pipelines, item: gl.tensor, rows_desc: tma.tensor_descriptor, columns_desc: tma.tensor_descriptor,
    tile: Tile, STEPS: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    for step in range(STEPS):
        i = item + step
        pipelines.rows.acquire(i)
        arrival = pipelines.rows.expect(i, rows_desc.block_type.nbytes + columns_desc.block_type.nbytes)
        rows = pipelines.rows.tile(i).reshape(rows_desc.block_type.shape)
        columns = pipelines.columns.index(pipelines.rows.slot(i)).reshape(columns_desc.block_type.shape)
        tma_load(rows_desc, [tile.head, tile.first_row, step * BLOCK], arrival, rows)
        tma_load(columns_desc, [tile.head // GROUP, tile.first_key, step * BLOCK], arrival, columns)


@gluon.jit
def _compute(
    context: gl.tuple, scales: gl.tuple, pipelines: Pipelines, panel: Panel, KEY_STEPS: gl.constexpr,
    VALUE_STEPS: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Run one warpgroup. P and dS wait in registers, in 16 bits, and are stored while the next product runs."""
    scratch_desc, lse_ptr, minus_delta_ptr, lo_ptr, hi_ptr, tokens, padded_tokens = context
    DTYPE: gl.constexpr = scratch_desc.dtype
    nothing = to_pairs(accumulator(BLOCK), DTYPE)
    ds, ds_block = (nothing, nothing, nothing, nothing), 2 * blocks_of_p(panel)  # TMA drops a store past the end
    received = 0
    tile = _receive_tile(pipelines.jobs, received)
    while tile.first_row >= 0:
        first_row = tile.first_row + WARPGROUP * WARPGROUP_ROWS
        item = received * (KEY_STEPS + VALUE_STEPS) + opaque_zero(tile.head)
        lo, hi = load_rows(lo_ptr, first_row, tokens, BLOCK), load_rows(hi_ptr, first_row, tokens, BLOCK)
        rows = first_row + gl.arange(0, WARPGROUP_ROWS, lo.type.layout)
        places = tile.head * padded_tokens + thread_order(rows)
        lse = gl.load(lse_ptr + places, rows < tokens, float("inf"))
        minus_delta = gl.load(minus_delta_ptr + places, rows < tokens, 0.0)
        p_block = block_of_p(panel, tile.head, first_row, tile.first_key)

        scores = _multiply(pipelines, item, KEY_STEPS, scratch_desc, ds, ds_block, WARPGROUP)
        row_data, place = (lo, hi, lse), (pipelines, scratch_desc, tile.first_key, p_block)
        if tile.masked != 0:
            factors = _exponentiate(scores, row_data, scales, place, True, WARPGROUP)
        else:
            factors = _exponentiate(scores, row_data, scales, place, False, WARPGROUP)

        unstored = factors if scales[0] is None else ()
        dp = _multiply(pipelines, item + KEY_STEPS, VALUE_STEPS, scratch_desc, unstored, p_block, WARPGROUP)
        products = ()
        ds_block = p_block + blocks_of_p(panel)
        for quarter in gl.static_range(_QUARTERS):
            factor = from_pairs(factors[quarter], DTYPE).to(gl.float32)
            factor = gl.convert_layout(factor, accumulator_layout(BLOCK), assert_trivial=True)
            products += (to_pairs(factor * (dp[quarter] + minus_delta[:, None]), DTYPE),)  # type: ignore[assignment]
        ds = products  # type: ignore[assignment]
        received += 1
        tile = _receive_tile(pipelines.jobs, received)
    for quarter in gl.static_range(_QUARTERS):
        _store(pipelines, scratch_desc, from_pairs(ds[quarter], DTYPE), ds_block, quarter, WARPGROUP)
    tma.store_wait(0)


@gluon.jit
def _exponentiate(
    scores: gl.tuple, row_data: gl.tuple, scales: gl.tuple, place: gl.tuple, MASKED: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> tuple:  # fmt: skip
    """Return what multiplies dP to give dS, in pairs. That is P, or with a softcap P times the cap's slope.

    The registers cannot hold both, so in that case P is stored at once.
    """
    lo, hi, lse = row_data
    inner_scale, scale = scales
    pipelines, scratch_desc, first_key, p_block = place
    factors = ()
    for quarter in gl.static_range(_QUARTERS):
        capped = apply_softcap(scores[quarter], inner_scale)
        p = gl.exp2(capped * scale - lse[:, None])
        if MASKED:
            p = apply_mask(p, lo, hi, first_key + quarter * BLOCK, 0.0)
        if inner_scale is not None:
            _store(pipelines, scratch_desc, p.to(scratch_desc.dtype), p_block, quarter, WARPGROUP)
            p *= 1.0 - capped * capped
        factors += (to_pairs(p, scratch_desc.dtype),)  # type: ignore[assignment]
    return factors


@gluon.jit
def _receive_tile(jobs: Pipeline, i: gl.tensor) -> Tile:
    record = receive_record(jobs, i)
    tile = Tile(record_field(record, 0), record_field(record, 1), record_field(record, 2), record_field(record, 3))
    jobs.release(i)
    return tile


@gluon.jit
def _multiply(
    pipelines: Pipelines, item: gl.tensor, STEPS: gl.constexpr, scratch_desc: tma.tensor_descriptor, unstored: gl.tuple,
    first_block: gl.tensor, WARPGROUP: gl.constexpr,
) -> tuple:  # fmt: skip
    """Return the next product in four blocks of columns, and meanwhile store the `unstored` ones of the last."""
    product = accumulator(TILE_COLUMNS)
    for step in gl.static_range(STEPS):
        i = item + step
        rows = pipelines.rows.tile(i).slice(WARPGROUP * WARPGROUP_ROWS, WARPGROUP_ROWS)
        columns = pipelines.columns.index(pipelines.rows.slot(i)).permute((1, 0))
        pipelines.rows.wait(i)
        product = warpgroup_mma(rows, columns, product, use_acc=step > 0, is_async=True)
        if step > 0:
            product = warpgroup_mma_wait(1, deps=[product])
            pipelines.rows.release(i - 1)
        for quarter in gl.static_range(len(unstored)):
            if quarter * STEPS // _QUARTERS == step:
                block = from_pairs(unstored[quarter], scratch_desc.dtype)
                _store(pipelines, scratch_desc, block, first_block, quarter, WARPGROUP)
    product = warpgroup_mma_wait(0, deps=[product])
    pipelines.rows.release(item + STEPS - 1)
    left, right = _halves(product)
    return _halves(left) + _halves(right)


@gluon.jit
def _halves(tile: gl.tensor) -> tuple:
    """Return the left and the right half of an accumulator. No register moves."""
    LAYOUT: gl.constexpr = accumulator_layout(tile.shape[1] // 2)
    left, right = gl.split(tile.reshape([WARPGROUP_ROWS, 2, tile.shape[1] // 2]).permute([0, 2, 1]))
    return gl.convert_layout(left, LAYOUT, assert_trivial=True), gl.convert_layout(right, LAYOUT, assert_trivial=True)


@gluon.jit
def _store(
    pipelines: Pipelines, scratch_desc: tma.tensor_descriptor, block: gl.tensor, first_block: gl.tensor,
    QUARTER: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Start writing a block to the scratch buffer."""
    staging = pipelines.staging.index(2 * WARPGROUP + QUARTER % 2)
    tma.store_wait(1)
    warpgroup_barrier()  # only the thread that started the store has waited for it
    staging.store(block)
    fence_async_shared()
    warpgroup_barrier()
    tma_store(scratch_desc, [first_block + QUARTER, 0, 0], staging.reshape(scratch_desc.block_type.shape))
