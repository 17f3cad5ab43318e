"""The tile scheduler: which queries a program takes next, and which key blocks they see.

A job is 64 queries for each warpgroup. The warpgroups take the same queries of as many heads where those share a KV
head, which wastes less at a document's edges, and otherwise consecutive queries of one head.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.hopper.pipeline import Pipeline, create_pipeline
from longctx_kernels.attention.hopper.tiles import WARPGROUP_ROWS
from longctx_kernels.runtime import cdiv, multiprocessors

VECTOR_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_FIELDS = gl.constexpr(8)


class Job(NamedTuple):
    """A tile of queries and its key blocks.

    Step i takes the keys from `last_key - i * KEYS`, and steps `unmasked_start:unmasked_stop` need no mask. A job of no
    steps says that the loader found no more.
    """

    first_row: gl.tensor
    first_head: gl.tensor
    last_key: gl.tensor
    unmasked_start: gl.tensor
    unmasked_stop: gl.tensor
    steps: gl.tensor


def count_jobs(tokens: int, heads: int, group: int, warpgroups: int) -> int:
    return cdiv(tokens, rows_in_job(group, warpgroups)) * heads // heads_in_job(group, warpgroups)


def persistent_programs(problem: Problem) -> int:
    """Return the grid size of a persistent kernel: a program for each multiprocessor outside the `sm_margin`."""
    return max(1, multiprocessors(problem.q.device) - problem.sm_margin)


def block_keys(width: int) -> int:
    """Return the keys in a block: as many as leave their scores room in registers, beside a result of this width."""
    return 64 if width == 256 else 128


def kv_heads_together(programs_per_kv_head: int, kv_heads: int, device: torch.device) -> int:
    """Return how many KV heads' programs to interleave.

    One KV head at a time keeps the most in L2. But the last heads must bring enough short jobs to even out the end.
    """
    enough = 1.9 * multiprocessors(device) / programs_per_kv_head
    return next((count for count in range(1, kv_heads) if kv_heads % count == 0 and count >= enough), kv_heads)


@gluon.constexpr_function
def heads_in_job(group: int, warpgroups: int) -> int:
    return 1 if group % warpgroups else warpgroups


@gluon.constexpr_function
def rows_in_job(group: int, warpgroups: int) -> int:
    return 64 * warpgroups if group % warpgroups else 64


@gluon.jit
def own_queries(job: Job, GROUP: gl.constexpr, WARPGROUPS: gl.constexpr, WARPGROUP: gl.constexpr) -> tuple:
    """Return a warpgroup's first row and its head."""
    HEADS: gl.constexpr = heads_in_job(GROUP, WARPGROUPS)
    return job.first_row + WARPGROUP // HEADS * WARPGROUP_ROWS, job.first_head + WARPGROUP % HEADS


@gluon.jit
def find_job(
    number: gl.tensor, lo_ptr: gl.tensor, hi_ptr: gl.tensor, tokens: gl.tensor, together: gl.tensor,
    GROUP: gl.constexpr, WARPGROUPS: gl.constexpr, k_desc: tma.tensor_descriptor, ALIGNED: gl.constexpr = False,
) -> Job:  # fmt: skip
    """Return the job with this number.

    Jobs go through the heads `together` KV heads at a time, and through the queries from last to first, so that under a
    causal mask the longest come first.
    """
    ROWS: gl.constexpr = rows_in_job(GROUP, WARPGROUPS)
    HEADS: gl.constexpr = heads_in_job(GROUP, WARPGROUPS)
    KEYS: gl.constexpr = k_desc.block_type.shape[1]
    tiles, across = gl.cdiv(tokens, ROWS), together * (GROUP // HEADS)
    section, tile = number // across // tiles, tiles - 1 - number // across % tiles
    first_row = tile * ROWS
    last_row = gl.minimum(first_row + ROWS, tokens) - 1
    # Blocks count from the first key that is seen, so that a document's start needs no mask.
    origin = gl.load(lo_ptr + first_row)
    if ALIGNED or k_desc.dtype.is_int8():  # but they must not straddle a selection's words, or the scales' blocks
        origin &= -KEYS
    steps = gl.maximum(gl.cdiv(gl.load(hi_ptr + last_row) - origin, KEYS), 1)
    # Every row sees a key before the unmasked blocks, and the first step is always masked.
    unmasked_start = gl.maximum(steps - gl.maximum(gl.load(hi_ptr + first_row) - origin - 1, 0) // KEYS, 1)
    unmasked_stop = gl.maximum(steps - gl.cdiv(gl.load(lo_ptr + last_row) - origin, KEYS), unmasked_start)
    first_head = (section * across + number % across) * HEADS
    return Job(first_row, first_head, origin + (steps - 1) * KEYS, unmasked_start, unmasked_stop, steps)


@gluon.jit
def create_job_pipeline(WARPGROUPS: gl.constexpr) -> Pipeline:
    return create_pipeline(gl.int32, [2, _FIELDS], VECTOR_LAYOUT, 1, WARPGROUPS)


@gluon.jit
def send_job(pipeline: Pipeline, i: gl.tensor, job: Job) -> None:
    """Write a job's fields to slot i, which the caller has acquired, and commit it."""
    field = gl.arange(0, _FIELDS, gl.BlockedLayout([1], [32], [1], [0]))
    record = gl.zeros_like(field)
    for n in gl.static_range(len(job)):
        record = gl.where(field == n, job[n], record)
    pipeline.tile(i).store(record)
    pipeline.commit(i)


@gluon.jit
def receive_job(pipeline: Pipeline, i: gl.tensor) -> Job:
    record = receive_record(pipeline, i)
    return Job(
        record_field(record, 0), record_field(record, 1), record_field(record, 2), record_field(record, 3),
        record_field(record, 4), record_field(record, 5),
    )  # fmt: skip


@gluon.jit
def receive_record(pipeline: Pipeline, i: gl.tensor) -> gl.tensor:
    """Wait for the job that `send_job` sent as item i, and return its fields as a vector."""
    pipeline.wait(i)
    return pipeline.tile(i).load(gl.SliceLayout(0, gl.BlockedLayout([1, _FIELDS], [32, 1], [4, 1], [1, 0])))


@gluon.jit
def record_field(record: gl.tensor, N: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, _FIELDS, record.type.layout) == N, record, 0), 0)
