"""The public `select_keys` call."""

import torch
from torch import Tensor

from longctx_kernels import runtime
from longctx_kernels.attention.spans import Spans, cache_of, checked_spans
from longctx_kernels.indexer import torch as plain
from longctx_kernels.indexer.contract import Panel

MAX_HEAD_DIM = 256  # of the Triton kernel
PANEL_QUERIES = 2048  # whose scores exist at one time


@torch.compiler.disable
@torch.no_grad()
def select_keys(
    q: Tensor, k: Tensor, spans: Spans, count: int, *, weights: Tensor | None = None, gaps: Tensor | None = None
) -> Tensor:
    """Return each query's `count` best keys within its span, in O(N) memory, as `attention` takes its `indices`.

    A key's score is the sum over heads of `weight * relu(q . k)`, in float32. Of equal scores, the earlier key wins.
    The result is [tokens, count] in int32. A row ascends, and ends in -1 if its span has too few keys.

    Args:
        q: [tokens, heads, dim].
        k: [keys, dim], for all heads.
        spans: the keys that each query chooses from.
        count: how many it chooses.
        weights: [tokens, heads]; 1 by default.
        gaps: [tokens, 2]; the start and the end of a range within its span that a query does not choose from.
    """
    _check(q, k, count, weights, gaps)
    spans = checked_spans(spans, q, k)
    weights = None if weights is None else runtime.widened(weights).contiguous()
    gaps = None if gaps is None else gaps.int().contiguous()
    select = plain.select
    if _runs_on_triton(q):
        from longctx_kernels.indexer.triton import select

    out = torch.full((len(q), count), -1, dtype=torch.int32, device=q.device)
    with runtime.launching_on(q.device), torch.autocast(q.device.type, enabled=False):
        for rows, keys in _panels(spans):
            by_query = (None if x is None else x[rows] for x in (q, weights, spans.lo, spans.hi, gaps))
            select(Panel._make((*by_query, k[keys], keys.start)), out[rows])
    return out


def _runs_on_triton(q: Tensor) -> bool:
    reason = runtime.why_no_triton(q.device, q.dtype)
    if reason is None and q.shape[2] > MAX_HEAD_DIM:
        reason = f"they take head dims up to {MAX_HEAD_DIM}, not {q.shape[2]}"
    if reason and q.is_cuda:
        runtime.say_once(f"the indexer runs in plain PyTorch instead of Triton kernels: {reason}")
    return reason is None


def _panels(spans: Spans) -> list[tuple[slice, slice]]:
    """Return the queries and the keys of each panel that has any. The first use of a `Spans` waits for the device."""
    lo, hi, cache = spans.lo, spans.hi, cache_of(spans.lo, spans.hi)
    if Panel not in cache:
        firsts = torch.arange(0, len(lo), PANEL_QUERIES, device=lo.device)
        lasts = (firsts + PANEL_QUERIES).clamp(max=len(lo)) - 1
        bounds = torch.stack([firsts, lasts + 1, lo[firsts].long(), hi[lasts].long()], 1).tolist()
        cache[Panel] = [(slice(first, end), slice(start, stop)) for first, end, start, stop in bounds if start < stop]
    return cache[Panel]


def _check(q: Tensor, k: Tensor, count: int, weights: Tensor | None, gaps: Tensor | None) -> None:
    if q.ndim != 3 or k.ndim != 2 or q.shape[2] != k.shape[1] or 0 in q.shape[1:]:
        raise ValueError(f"q must be [tokens, heads, dim] and k [keys, dim], not {list(q.shape)} and {list(k.shape)}")
    if q.dtype != k.dtype or not q.is_floating_point():
        raise ValueError(f"q and k must share one floating-point dtype, not {q.dtype} and {k.dtype}")
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}")
    for name, given, shape in (("weights", weights, q.shape[:2]), ("gaps", gaps, (len(q), 2))):
        if given is not None and given.shape != shape:
            raise ValueError(f"{name} must be {list(shape)}, not {list(given.shape)}")
    if any(x is not None and x.device != q.device for x in (k, weights, gaps)):
        raise ValueError("q, k, weights and gaps must be on one device")
