"""The `torch` backend: FlashAttention's tiling in plain PyTorch, for CPUs and wherever Triton is missing."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from longctx_kernels.attention.contract import Kernels, Problem
from longctx_kernels.attention.dropout import LEVELS, kept, levels_dropped
from longctx_kernels.attention.quantize import BLOCK, FP8, INT8, quantize, round_weights
from longctx_kernels.attention.spans import queries_of_keys

QUERY_TILE = 128
KEY_TILE = 1024


def is_default_on(device: torch.device) -> bool:
    return True


def why_not(problem: Problem) -> str | None:
    return None


def load() -> Kernels:
    return Kernels(forward, backward)


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    q, v = problem.q, problem.v
    tokens, heads, _ = q.shape
    out = q.new_empty(tokens, heads, v.shape[2])
    lse = q.new_empty(heads, tokens, dtype=_exact_dtype(q))
    with torch.autocast(q.device.type, enabled=False):
        rounded = _rounded(problem)
        for rows, key_tiles in _tiles(problem):
            queries = _by_kv_head(rounded.q[rows], problem)
            top = queries.new_full((*queries.shape[:2], 1), torch.finfo(queries.dtype).min)
            total = torch.zeros_like(top)
            summed = queries.new_zeros(*queries.shape[:2], v.shape[2])
            for keys in key_tiles:
                scores = _bias_and_hide(_scores(queries, keys, rounded), rows, keys, problem)
                new_top = torch.maximum(top, scores.amax(2, keepdim=True))
                weights, decay, top = scores.sub_(new_top).exp_(), (top - new_top).exp_(), new_top
                total = total * decay + weights.sum(2, keepdim=True)
                weights = round_weights(weights) if problem.fp8 else weights
                if problem.dropout:
                    weights *= _dropout_factors(weights, rows, keys, problem)
                summed.mul_(decay).baddbmm_(weights, _by_kv_head(rounded.v[keys], problem))
            out[rows] = _by_token(summed / total.masked_fill(total == 0, 1), heads)
            lse[:, rows] = (top + total.log()).view(heads, -1)
    return out, lse


def backward(
    problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, lo, hi = problem.q, problem.k, problem.v, problem.lo, problem.hi
    heads, kv_heads = q.shape[1], k.shape[1]
    dq = q.new_empty(q.shape)
    dk, dv = (t.new_zeros(t.shape, dtype=_exact_dtype(t)) for t in (k, v))
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)  # a row with no key then gets weights of 0, not NaN
    with torch.autocast(q.device.type, enabled=False):
        rounded, rounded_d_out = _rounded(problem), _in_8_bits(d_out, lo, hi, FP8) if problem.fp8 else d_out
        for rows, key_tiles in _tiles(problem):
            queries, rounded_queries, d_rows, rounded_d_rows = (
                _by_kv_head(t[rows], problem) for t in (q, rounded.q, d_out, rounded_d_out)
            )
            row_lse = lse[:, rows].reshape(kv_heads, -1, 1)
            delta = (rounded_d_rows * _by_kv_head(out[rows], problem)).sum(2, keepdim=True)
            if d_lse is not None:
                delta -= d_lse[:, rows].reshape(kv_heads, -1, 1)
            d_queries = torch.zeros_like(queries)
            for keys in key_tiles:
                scores = _scores(rounded_queries, keys, rounded)
                slope = problem.scale * (1 - (scores / problem.softcap) ** 2 if problem.softcap else 1)
                weights = _bias_and_hide(scores, rows, keys, problem).sub_(row_lse).exp_()
                d_weights = rounded_d_rows @ _by_kv_head(rounded.v[keys], problem).mT
                used = weights
                if problem.dropout:
                    factors = _dropout_factors(weights, rows, keys, problem)
                    used, d_weights = weights * factors, d_weights.mul_(factors)
                d_scores = d_weights.sub_(delta).mul_(weights).mul_(slope)
                d_queries.baddbmm_(d_scores, _by_kv_head(k[keys], problem))
                dk[keys] += _by_token(d_scores.mT @ queries, kv_heads)
                dv[keys] += _by_token(used.mT @ d_rows, kv_heads)
            dq[rows] = _by_token(d_queries, heads)
    return dq, dk.to(k.dtype), dv.to(v.dtype)


def _rounded(problem: Problem) -> Problem:
    """Return the problem with q, k and v rounded as FP8 attention rounds them, if it asks for FP8."""
    if not problem.fp8:
        return problem
    q, k, v, lo, hi = problem.q, problem.k, problem.v, problem.lo, problem.hi
    of_keys = queries_of_keys(lo, hi, len(k))
    return replace(
        problem, q=_in_8_bits(q, lo, hi, INT8), k=_in_8_bits(k, *of_keys, INT8), v=_in_8_bits(v, *of_keys, FP8)
    )


def _in_8_bits(x: Tensor, lo: Tensor, hi: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = quantize(x, lo, hi, dtype).dequantized().to(_exact_dtype(x))
    return rounded if dtype == INT8 else rounded[:, :, : x.shape[2]]  # a rotation fills the padding too


def _tiles(problem: Problem) -> Iterator[tuple[slice, list[slice]]]:
    """Yield each tile of queries, with the tiles of keys that it sees."""
    lo, hi = problem.lo.cpu(), problem.hi.cpu()
    for first in range(0, len(lo), QUERY_TILE):
        rows = slice(first, min(first + QUERY_TILE, len(lo)))
        start, stop = int(lo[first]), int(hi[rows.stop - 1])
        start -= start % BLOCK if problem.fp8 else 0
        yield rows, [slice(key, min(key + KEY_TILE, stop)) for key in range(start, stop, KEY_TILE)]


def _scores(queries: Tensor, keys: slice, problem: Problem) -> Tensor:
    scores = (queries @ _by_kv_head(problem.k[keys], problem).mT).mul_(problem.scale)
    return scores.div_(problem.softcap).tanh_().mul_(problem.softcap) if problem.softcap else scores


def _bias_and_hide(scores: Tensor, rows: slice, keys: slice, problem: Problem) -> Tensor:
    key = torch.arange(keys.start, keys.stop, device=scores.device)
    hidden = (key < problem.lo[rows, None]) | (key >= problem.hi[rows, None])
    if problem.indices is not None:
        hidden |= ~_is_selected(problem.indices[rows], key, keys, problem.block_size)
    by_head = scores.view(-1, *hidden.shape)
    if problem.slopes is not None and problem.diagonal is not None:
        by_head -= problem.slopes[:, rows, None].to(scores.dtype) * (problem.diagonal[rows, None] - key).abs()
    by_head.masked_fill_(hidden, -torch.inf)
    return scores


def _is_selected(indices: Tensor, key: Tensor, keys: slice, block_size: int) -> Tensor:
    """Return which keys of a tile each of its queries has selected."""
    first, last = keys.start // block_size, (keys.stop - 1) // block_size
    marks = indices.new_zeros(len(indices), last - first + 3, dtype=torch.bool)  # a column at each end takes the rest
    marks.scatter_(1, indices.long().clamp(first - 1, last + 1) - (first - 1), True)
    return marks[:, key // block_size - (first - 1)]


def _dropout_factors(weights: Tensor, rows: slice, keys: slice, problem: Problem) -> Tensor:
    assert problem.seed is not None
    numbers = (torch.arange(s.start, s.stop, dtype=torch.int32, device=weights.device) for s in (rows, keys))
    mask = kept(problem.seed, problem.dropout, problem.q.shape[1], *numbers)
    return mask.view(weights.shape).to(weights.dtype) * (LEVELS / (LEVELS - levels_dropped(problem.dropout)))


def _by_kv_head(tile: Tensor, problem: Problem) -> Tensor:
    """Reshape [tokens, heads, dim] to [kv_heads, group * tokens, dim], so that one product serves a whole group."""
    return tile.transpose(0, 1).to(_exact_dtype(tile)).reshape(problem.k.shape[1], -1, tile.shape[2])


def _by_token(tile: Tensor, heads: int) -> Tensor:
    return tile.reshape(heads, -1, tile.shape[2]).transpose(0, 1)


def _exact_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
