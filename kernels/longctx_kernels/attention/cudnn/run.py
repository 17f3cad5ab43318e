"""Runs a plan: its blocks on cuDNN, its rest on Triton's kernels, and their sums in float32."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from longctx_kernels.attention import triton
from longctx_kernels.attention.contract import Problem
from longctx_kernels.attention.cudnn.blocks import block_backward, block_forward
from longctx_kernels.attention.cudnn.plan import SHORTEST, Block, Plan, make_plan, plan_from_lengths, tile_size
from longctx_kernels.attention.merge import add_to_sum, merge_into
from longctx_kernels.attention.spans import HostLengths, cache_of
from longctx_kernels.runtime import say_once

_TRITON = triton.load()
_warmed_up: set[tuple[object, ...]] = set()


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    plan = _plan_of(problem)
    if problem.backend == "cudnn" and not plan.blocks:
        say_once("the cudnn backend leaves short documents and sliding windows to the triton backend's kernels")
    if warm_up := _warm_up_plan(problem, plan, "forward"):
        _forward(problem, warm_up)
    return _forward(problem, plan)


def backward(
    problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    plan = _plan_of(problem)
    if d_lse is not None:
        if plan.blocks:
            say_once(
                "cuDNN has no gradient through the LSE or sinks, so that backward runs on the slower triton backend"
            )
        return _TRITON.backward(problem, out, lse, d_out, d_lse)
    if warm_up := _warm_up_plan(problem, plan, "backward"):
        _backward(problem, warm_up, out, lse, d_out)
    return _backward(problem, plan, out, lse, d_out)


def _forward(problem: Problem, plan: Plan) -> tuple[Tensor, Tensor]:
    if plan.rest_lo is None:
        return block_forward(problem, plan.blocks[0])
    out, lse = _TRITON.forward(replace(problem, lo=plan.rest_lo))
    for rows, blocks in _by_queries(plan):
        total, total_lse = out[rows].to(lse.dtype), lse[:, rows].contiguous()
        for block in blocks:
            total_lse = merge_into(total, total_lse, *block_forward(problem, block))
        out[rows], lse[:, rows] = total, total_lse
    return out, lse


def _backward(problem: Problem, plan: Plan, out: Tensor, lse: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not plan.blocks:
        return _TRITON.backward(problem, out, lse, d_out, None)
    if plan.rest_lo is None:
        return block_backward(problem, plan.blocks[0], out, lse, d_out)
    dq, dk, dv = _TRITON.backward(replace(problem, lo=plan.rest_lo), out, lse, d_out, None)
    dk, dv = dk.to(lse.dtype), dv.to(lse.dtype)
    for rows, blocks in _by_queries(plan):
        total = dq[rows].to(lse.dtype)
        for block in blocks:
            sums = total, dk[block.columns], dv[block.columns]
            for running, share in zip(sums, block_backward(problem, block, out, lse, d_out), strict=True):
                add_to_sum(running, share)
        dq[rows] = total
    return dq, dk.to(dq.dtype), dv.to(dq.dtype)


def _plan_of(problem: Problem) -> Plan:
    """Return the call's plan. Reading the spans waits for the device, so their plan is kept with them."""
    tokens, keys, insisted = problem.q.shape[0], problem.k.shape[0], problem.backend == "cudnn"
    arguments = keys, _width(problem), insisted
    plans = cache_of(problem.lo, problem.hi)
    if arguments not in plans:
        if min(tokens, keys) < SHORTEST and not insisted:
            return Plan([], problem.lo)
        plan = plan_from_lengths(plans[HostLengths], problem.lo, *arguments[1:]) if HostLengths in plans else None
        if plan is None:
            if _is_captured(problem):
                say_once("spans that are first used in a CUDA graph run on the triton backend's kernels, not on cuDNN")
                return Plan([], problem.lo)
            lo, hi = torch.stack([problem.lo, problem.hi]).cpu()
            plan = make_plan(lo, hi, *arguments)
        blocks, rest_lo = plan
        plans[arguments] = blocks, rest_lo.to(problem.lo.device) if blocks and rest_lo is not None else None
    blocks, rest_lo = plans[arguments]  # an entry that held `problem.lo` would keep itself alive
    return Plan(blocks, rest_lo if blocks else problem.lo)


def _warm_up_plan(problem: Problem, plan: Plan, direction: str) -> Plan | None:
    """Return a plan of one tile, the first time that rows of this kind are long enough to have tiles.

    Running it sets cuDNN up, which takes seconds, while Triton compiles too, and not at some later step.
    """
    if plan.rest_lo is None:
        return None
    q, v, tile = problem.q, problem.v, tile_size(_width(problem))
    kind = direction, q.device, q.dtype, q.shape[1:], v.shape[1:]
    if kind in _warmed_up or min(len(q), len(v)) < 2 * tile or _is_captured(problem):
        return None
    _warmed_up.add(kind)
    return Plan([Block(0, 0, tile, tile)], problem.hi)


def _width(problem: Problem) -> int:
    _, heads, dim = problem.q.shape
    return heads * max(dim, problem.v.shape[2])


def _is_captured(problem: Problem) -> bool:
    return problem.q.is_cuda and torch.cuda.is_current_stream_capturing()


def _by_queries(plan: Plan) -> Iterator[tuple[slice, Iterator[Block]]]:
    return itertools.groupby(plan.blocks, lambda block: block.rows)
