"""The wide backward's second kernel: dQ = dS @ K, dK += dS.T @ Q and dV += P.T @ dO, from a panel's P and dS.

It is persistent. A job is 128 rows and 256 dims of one gradient. It reads only the blocks of the scratch buffer that
the spans reach, which are among those that the first kernel wrote.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.compat import tma_load
from longctx_kernels.attention.hopper.jobs import (
    create_job_pipeline,
    persistent_programs,
    receive_record,
    record_field,
    send_job,
)
from longctx_kernels.attention.hopper.pipeline import Pipeline
from longctx_kernels.attention.hopper.tiles import (
    LAUNCH_OPTIONS,
    WARPGROUP_ROWS,
    accumulator,
    create_tile_pipeline,
    store_rows,
    tile_descriptor,
    tile_layout,
)
from longctx_kernels.attention.hopper.wide.panels import (
    BLOCK,
    STAGES,
    TILE_COLUMNS,
    TILE_ROWS,
    Panel,
    block_of_p,
    blocks_of_p,
    keys_seen,
)
from longctx_kernels.attention.spans import queries_of_keys

DQ, DK, DV, DONE = (gl.constexpr(kind) for kind in range(4))


def gradients_launcher(
    problem: Problem, d_out: Tensor, scratch: TensorDescriptor, shape: tuple[int, int, int], dq: Tensor, dk_sum: Tensor,
    dv_sum: Tensor,
) -> Callable[[Tensor, int, int], None]:  # fmt: skip
    """Return a function that launches the kernel, given the job counters and a panel's first query and head.

    It writes the panel's rows of `dq`, and adds to the sums, which hold only the panel's KV heads.
    """
    (tokens, heads, dim), (_, kv_heads, value_dim) = problem.q.shape, problem.v.shape
    factors = (tile_descriptor(t, BLOCK.value, TILE_COLUMNS.value) for t in (problem.k, problem.q, d_out))
    return functools.partial(
        _multiply_weights[(persistent_programs(problem),)], scratch, *factors, dq, dk_sum, dv_sum, problem.lo,
        problem.hi, *queries_of_keys(problem.lo, problem.hi, shape[2] * BLOCK.value), problem.scale, tokens,
        heads, dim, value_dim, heads // kv_heads, *shape, **LAUNCH_OPTIONS,
    )  # fmt: skip


class Tile(NamedTuple):
    """A job. For dK and dV, the rows are keys and `head` counts the panel's KV heads."""

    kind: gl.tensor
    first_row: gl.tensor
    head: gl.tensor
    part: gl.tensor  # of the dims
    steps: gl.tensor


class Pipelines(NamedTuple):
    factors: Pipeline  # [64, 256] of K, Q or dO
    weights: gl.shared_memory_descriptor  # a block of P or dS for each warpgroup, which arrive with it
    jobs: Pipeline


@gluon.jit(do_not_specialize=["tokens", "all_heads", "queries", "heads", "key_blocks", "first_query", "first_head"])
def _multiply_weights(
    scratch_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, q_desc: tma.tensor_descriptor,
    do_desc: tma.tensor_descriptor, dq_ptr: gl.tensor, dk_ptr: gl.tensor, dv_ptr: gl.tensor, lo_ptr: gl.tensor,
    hi_ptr: gl.tensor, q_lo_ptr: gl.tensor, q_hi_ptr: gl.tensor, scale: gl.float32, tokens: gl.int32,
    all_heads: gl.int32, DIM: gl.constexpr, VALUE_DIM: gl.constexpr, GROUP: gl.constexpr, queries: gl.int32,
    heads: gl.int32, key_blocks: gl.int32, counters_ptr: gl.tensor, first_query: gl.int32, first_head: gl.int32,
) -> None:  # fmt: skip
    panel = Panel(first_query, queries, first_head, heads, key_blocks)
    gl.store(counters_ptr, 0)
    pipelines = Pipelines(
        create_tile_pipeline(k_desc, STAGES, 2),
        gl.allocate_shared_memory(k_desc.dtype, [2 * STAGES, BLOCK, BLOCK], tile_layout(16, BLOCK)),
        create_job_pipeline(2),
    )
    fence_async_shared()
    results, sizes = (dq_ptr, dk_ptr, dv_ptr), (tokens, all_heads, gl.cdiv(heads, GROUP))
    sources, spans = (scratch_desc, k_desc, q_desc, do_desc), (lo_ptr, hi_ptr, q_lo_ptr, q_hi_ptr)
    gl.warp_specialize(
        [
            (_compute, (results, sizes, pipelines, scale, DIM, VALUE_DIM, 0)),
            (_compute, (results, sizes, pipelines, scale, DIM, VALUE_DIM, 1)),
            (_load, (sources, spans, counters_ptr + 1, pipelines, panel, tokens, DIM, VALUE_DIM, GROUP)),
        ],
        [4, 1],  # warps, and registers a thread, of all but the first role
        [224, 56],
    )
    pipelines.factors.close()
    pipelines.jobs.close()


@gluon.jit
def _load(
    sources: gl.tuple, spans: gl.tuple, counter_ptr: gl.tensor, pipelines: Pipelines, panel: Panel, tokens: gl.tensor,
    DIM: gl.constexpr, VALUE_DIM: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    """Take job numbers from the counter. Under a causal mask the longest come first: dQ's, then the earliest keys'.

    Jobs that read the same blocks of the scratch buffer are neighbours, so that all but the first find them in L2.
    """
    scratch_desc, k_desc, q_desc, do_desc = sources
    lo_ptr, hi_ptr, q_lo_ptr, q_hi_ptr = spans
    PARTS: gl.constexpr = (DIM + TILE_COLUMNS - 1) // TILE_COLUMNS
    KEY_PARTS: gl.constexpr = PARTS + (VALUE_DIM + TILE_COLUMNS - 1) // TILE_COLUMNS  # of dK and dV together
    end = gl.minimum(panel.first_query + panel.queries, tokens)
    query_tiles, kv_heads = gl.cdiv(end - panel.first_query, TILE_ROWS), gl.cdiv(panel.heads, GROUP)
    first_key_tile = gl.load(lo_ptr + panel.first_query) // TILE_ROWS
    key_tiles = gl.cdiv(gl.load(hi_ptr + end - 1), TILE_ROWS) - first_key_tile
    query_jobs = query_tiles * panel.heads * PARTS
    number, sent, item = gl.program_id(0), 0, 0
    while number < query_jobs + key_tiles * kv_heads * KEY_PARTS:
        if number < query_jobs:
            first_row = panel.first_query + (query_tiles - 1 - number // PARTS // panel.heads) * TILE_ROWS
            head, part = panel.first_head + number // PARTS % panel.heads, number % PARTS
            start, stop = keys_seen(lo_ptr, hi_ptr, first_row, tokens)
            start = start // BLOCK * BLOCK
            sent = _send(pipelines.jobs, sent, Tile(DQ, first_row, head, part, gl.cdiv(stop - start, BLOCK)))
            for key in range(start, stop, BLOCK):
                block = blocks_of_p(panel) + block_of_p(panel, head, first_row, key)
                at = (head // GROUP, key, part * TILE_COLUMNS)
                item = _load_step(pipelines, item, scratch_desc, block, panel.key_blocks, k_desc, at)
        else:
            key_tile, part = (number - query_jobs) // KEY_PARTS, (number - query_jobs) % KEY_PARTS
            first_key, kv_head = (first_key_tile + key_tile // kv_heads) * TILE_ROWS, key_tile % kv_heads
            start = gl.maximum(gl.load(q_lo_ptr + first_key), panel.first_query)
            stop = gl.minimum(gl.load(q_hi_ptr + first_key + TILE_ROWS - 1), end)
            if start < stop:
                start, heads = start // BLOCK * BLOCK, gl.minimum(panel.heads, GROUP)
                kind = gl.where(part < PARTS, DK, DV)
                part = gl.where(part < PARTS, part, part - PARTS)
                steps = heads * gl.cdiv(stop - start, BLOCK)
                sent = _send(pipelines.jobs, sent, Tile(kind, first_key, kv_head, part, steps))
                first_head = panel.first_head + kv_head * GROUP
                for head in range(first_head, first_head + heads):
                    for query in range(start, stop, BLOCK):
                        block, at = block_of_p(panel, head, query, first_key), (head, query, part * TILE_COLUMNS)
                        if kind == DK:
                            item = _load_step(pipelines, item, scratch_desc, blocks_of_p(panel) + block, 1, q_desc, at)
                        else:
                            item = _load_step(pipelines, item, scratch_desc, block, 1, do_desc, at)
        number = gl.num_programs(0) + gl.atomic_add(counter_ptr, 1, sem="relaxed")
    _send(pipelines.jobs, sent, Tile(DONE, 0, 0, 0, 0))


@gluon.jit
def _send(jobs: Pipeline, sent: gl.tensor, tile: Tile) -> gl.tensor:
    """Send the next job, and return how many have been sent."""
    jobs.acquire(sent)
    send_job(jobs, sent, tile)
    return sent + 1


@gluon.jit
def _load_step(
    pipelines: Pipelines, item: gl.tensor, scratch_desc: tma.tensor_descriptor, block: gl.tensor,
    block_stride: gl.tensor, factor_desc: tma.tensor_descriptor, at: gl.tuple,
) -> gl.tensor:  # fmt: skip
    """Start loading a scratch block for each warpgroup and the factor that both multiply. Return the next item."""
    pipelines.factors.acquire(item)
    arrival = pipelines.factors.expect(item, factor_desc.block_type.nbytes + 2 * scratch_desc.block_type.nbytes)
    for warpgroup in gl.static_range(2):
        weights = pipelines.weights.index(2 * pipelines.factors.slot(item) + warpgroup).reshape([1, BLOCK, BLOCK])
        tma_load(scratch_desc, [block + warpgroup * block_stride, 0, 0], arrival, weights)
    tma_load(factor_desc, at, arrival, pipelines.factors.tile(item).reshape(factor_desc.block_type.shape))
    return item + 1


@gluon.jit
def _compute(
    results: gl.tuple, sizes: gl.tuple, pipelines: Pipelines, scale: gl.tensor, DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr, WARPGROUP: gl.constexpr,
) -> None:  # fmt: skip
    dq_ptr, dk_ptr, dv_ptr = results
    tokens, heads, kv_heads = sizes
    received, item = 0, 0
    tile = _receive_tile(pipelines.jobs, received)
    while tile.kind != DONE:
        first_row, first_dim = tile.first_row + WARPGROUP * WARPGROUP_ROWS, tile.part * TILE_COLUMNS
        if tile.kind == DQ:
            dq = _multiply(pipelines, item, tile.steps, False, WARPGROUP)
            store_rows(dq_ptr, dq * scale, first_row, tokens, tile.head, heads, DIM, first_dim)
        else:
            gradient = _multiply(pipelines, item, tile.steps, True, WARPGROUP)
            if tile.kind == DK:
                _add_rows(dk_ptr, gradient * scale, first_row, tile.head, kv_heads, DIM, first_dim)
            else:
                _add_rows(dv_ptr, gradient, first_row, tile.head, kv_heads, VALUE_DIM, first_dim)
        item += tile.steps
        received += 1
        tile = _receive_tile(pipelines.jobs, received)


@gluon.jit
def _receive_tile(jobs: Pipeline, i: gl.tensor) -> Tile:
    record = receive_record(jobs, i)
    tile = Tile(
        record_field(record, 0), record_field(record, 1), record_field(record, 2), record_field(record, 3),
        record_field(record, 4),
    )  # fmt: skip
    jobs.release(i)
    return tile


@gluon.jit
def _multiply(
    pipelines: Pipelines, item: gl.tensor, steps: gl.tensor, TRANSPOSED: gl.constexpr, WARPGROUP: gl.constexpr
) -> gl.tensor:
    """Return the sum of the products of `steps` items, from `item` on."""
    product = warpgroup_mma_init(accumulator(TILE_COLUMNS))
    for i in range(item, item + steps):
        weights = pipelines.weights.index(2 * pipelines.factors.slot(i) + WARPGROUP)
        factor = pipelines.factors.tile(i)
        pipelines.factors.wait(i)
        product = warpgroup_mma(weights.permute((1, 0)) if TRANSPOSED else weights, factor, product, is_async=True)
        product = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[product]))
        pipelines.factors.release(i - 1, i > item)
    result = warpgroup_mma_wait(0, deps=[product])
    pipelines.factors.release(item + steps - 1, steps > 0)
    return result


@gluon.jit
def _add_rows(
    ptr: gl.tensor, tile: gl.tensor, first: gl.tensor, head: gl.tensor, heads: gl.tensor, DIM: gl.constexpr,
    first_dim: gl.tensor,
) -> None:  # fmt: skip
    """Add an accumulator to a float32 [keys, heads, DIM] sum that is padded to whole tiles.

    No other job of this launch has these entries. The add is atomic only so that nothing waits for a load.
    """
    WIDTH: gl.constexpr = (DIM + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS
    rows = first + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, tile.type.layout))[:, None]
    dims = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    gl.atomic_add(ptr + ((rows.to(gl.int64) * heads + head) * WIDTH + first_dim) + dims, tile, sem="relaxed")
