"""Dividing a call's queries between the dense kernels, which mask tiles, and the kernels that gather keys."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from longctx_kernels.attention.contract import Kernels, Problem
from longctx_kernels.attention.spans import Spans, cache_of
from longctx_kernels.attention.sparse import gather, settings
from longctx_kernels.runtime import cdiv


def with_selection(dense: Kernels) -> Kernels:
    """Return the entry points for problems that have a selection, given a backend's dense ones."""
    return Kernels(functools.partial(_forward, dense), functools.partial(_backward, dense))


class _Split(NamedTuple):
    tiled: Spans  # the spans, but narrow or empty for the queries that gather
    gathering: Tensor
    chunks: list[gather.Chunk]  # of those


def _forward(dense: Kernels, problem: Problem) -> tuple[Tensor, Tensor]:
    problem = _in_small_blocks(problem)
    if (split := _split(problem)) is None:
        return dense.forward(problem)
    out, lse = dense.forward(replace(problem, lo=split.tiled.lo, hi=split.tiled.hi))
    gather.forward(problem, split.gathering, out, lse)
    return out, lse


def _backward(
    dense: Kernels, problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    problem = _in_small_blocks(problem)
    if (split := _split(problem)) is None:
        return dense.backward(problem, out, lse, d_out, d_lse)
    tiled_lse = lse.index_fill(1, split.gathering, -torch.inf)  # as if those queries saw no key
    dq, dk, dv = dense.backward(replace(problem, lo=split.tiled.lo, hi=split.tiled.hi), out, tiled_lse, d_out, d_lse)
    stats = gather.query_gradient(problem, split.gathering, out, lse, d_out, d_lse, dq)
    dk, dv = dk.float(), dv.float()
    for chunk in split.chunks:
        gather.add_key_gradients(problem, chunk, d_out, stats, dk, dv)
    return dq, dk.to(dq.dtype), dv.to(dq.dtype)


def _in_small_blocks(problem: Problem) -> Problem:
    """Return the problem with contiguous indices, of blocks whose size is a power of two that the kernels take."""
    assert problem.indices is not None
    indices, size = problem.indices, math.gcd(problem.block_size, settings.MAX_BLOCK_SIZE)
    if (parts := problem.block_size // size) > 1:
        indices = (indices[:, :, None] * parts + torch.arange(parts, device=indices.device).int()).flatten(1)
    return replace(problem, indices=indices.contiguous(), block_size=size)


def _split(problem: Problem) -> _Split | None:
    """Return the division, or None if no query gathers. With many keys, a `Spans`' first use waits for the device."""
    lo, hi, size, ring = problem.lo, problem.hi, problem.block_size, settings.ring_blocks(problem)
    if cdiv(len(problem.k), size) <= ring:
        return None
    cache, key = cache_of(lo, hi), (_Split, size, ring, settings.CHUNK)
    if key not in cache:
        is_wide = (hi + (size - 1)) // size - lo // size > ring
        tiled_lo = hi.where(is_wide, lo).cummax(0).values  # spans may never step back
        gathering = (tiled_lo > lo).nonzero()[:, 0]
        cache[key] = None
        if len(gathering):
            parts = gathering.split(settings.CHUNK)
            bounds = torch.stack([lo[gathering[:: settings.CHUNK]], hi[torch.stack([part[-1] for part in parts])]], 1)
            blocks = [range(start // size, cdiv(stop, size)) for start, stop in bounds.tolist()]
            cache[key] = _Split(Spans(tiled_lo, hi, len(problem.k)), gathering, list(map(gather.Chunk, parts, blocks)))
    return cache[key]
