"""ALiBi and dropout on a tile. `queries` and `keys` are its numbers, one as a column and the other as a row."""

from typing import Any

import triton
import triton.language as tl

from longctx_kernels.attention import dropout
from longctx_kernels.attention.contract import Problem

LEVELS = tl.constexpr(dropout.LEVELS)


def modifier_arguments(problem: Problem) -> tuple[Any, ...]:
    """Return a kernel's seed_ptr, dropped, slopes_ptr and diagonal_ptr. A pointer of None leaves its code out."""
    return problem.seed, dropout.levels_dropped(problem.dropout), problem.slopes, problem.diagonal


@triton.jit
def alibi(
    scores: tl.tensor, slopes: tl.tensor, distances: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr
) -> tl.tensor:
    """Add ALiBi's bias to scores that `in_base_2` has not yet scaled."""
    return scores - slopes / (scale if SOFTCAP is None else SOFTCAP) * tl.abs(distances).to(tl.float32)


@triton.jit
def with_bias(
    scores: tl.tensor, slopes_ptr: tl.tensor, diagonal_ptr: tl.tensor, head: tl.tensor, queries: tl.tensor,
    keys: tl.tensor, tokens: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if slopes_ptr is not None:
        slopes = tl.load(slopes_ptr + head * tokens + queries, queries < tokens, 0.0)
        scores = alibi(scores, slopes, tl.load(diagonal_ptr + queries, queries < tokens, 0) - keys, scale, SOFTCAP)
    return scores


@triton.jit
def dropout_factors(
    seed_ptr: tl.tensor, dropped: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """Return 0 for a weight that is dropped, and for the others the factor that keeps the mean."""
    factors = 1.0
    if seed_ptr is not None:
        of_rows = _mix(_mix(_mix(tl.load(seed_ptr)) ^ head) ^ queries)
        of_keys = _mix(_mix(tl.load(seed_ptr + 1)) ^ keys)
        kept = _mix(of_rows ^ of_keys) & (LEVELS - 1) >= dropped
        factors = tl.where(kept, LEVELS / (LEVELS - dropped), 0.0)
    return factors


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = tl.mul(x ^ (x >> 16), 0x85EBCA6B, sanitize_overflow=False)
    x = tl.mul(x ^ (x >> 13), 0xC2B2AE35, sanitize_overflow=False)
    return (x ^ (x >> 16)).to(tl.int32)
