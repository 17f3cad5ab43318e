"""Indexed attention with a KV cache, as in generate(). Each row is one document, and a selection lists cache slots."""

import torch
from torch import Tensor
from torch.nn import functional

from longctx_kernels import Spans, select_keys
from longctx_kernels.attention.api import AttentionCall, add_sinks
from longctx_kernels.attention.contract import Options


def select(
    q: Tensor, k: Tensor, weights: Tensor | None, counts: Tensor, budget: int, size: int, with_incomplete: bool
) -> Tensor:
    """Return [batch, queries, count]: the slots that each query sees, or -1, as transformers' own helpers do.

    Args:
        q: [batch, queries, heads, dim].
        k: [batch, blocks, dim], from the cache.
        weights: [batch, queries, heads].
        counts: transformers' compression mask, which for each edge between slots counts the real tokens before it.
        budget: in tokens.
        size: the tokens in a block.
        with_incomplete: whether a query also sees its own block while that is incomplete.
    """
    (batch, queries), blocks, device = q.shape[:2], k.shape[1], q.device
    seen = counts[:, -queries:]
    first = (torch.arange(batch, device=device) * blocks)[:, None].expand_as(seen)
    spans = Spans(first.flatten(), (first + seen // size).flatten(), batch * blocks)
    weights = None if weights is None else weights.flatten(0, 1)
    best = select_keys(q.flatten(0, 1), k.flatten(0, 1), spans, budget // size, weights=weights)
    best = best.unflatten(0, seen.shape) - first[:, :, None].int()
    if with_incomplete and size > 1:
        best = torch.cat([best, (seen // size).where(seen % size > 0, -1)[:, :, None].int()], 2)
    tokens = (best[..., None] * size + torch.arange(size, dtype=torch.int32, device=device)).flatten(2)
    slots = torch.searchsorted(counts.int().contiguous(), tokens.flatten(1), right=True, out_int32=True).view_as(tokens)
    slots += counts[0, 0] - 1  # a static cache's mask begins with a negative entry for each unfilled slot
    return slots.masked_fill_((tokens < 0) | (tokens >= seen[:, :, None]), -1)


def attend(query: Tensor, key: Tensor, value: Tensor, slots: Tensor, options: Options, sinks: Tensor | None) -> Tensor:
    """Take [batch, heads, tokens, dim] and the selected slots, and return [batch, queries, heads, dim]."""
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if queries * min(slots.shape[2], keys) <= keys:  # a decoding step reads only the selected part of the cache
        slots = slots.sort(2, descending=True).values[:, :, :keys]
        rows, places = torch.arange(batch, device=q.device)[:, None], slots.flatten(1).clamp(min=0)
        lo = torch.arange(0, slots.numel(), slots.shape[2], device=q.device)
        spans = Spans(lo, lo + (slots >= 0).sum(2).flatten(), slots.numel())
        q, k, v = (x.flatten(0, 1) for x in (q, k[rows, places], v[rows, places]))
        out, _ = add_sinks(*AttentionCall.checked(q, k, v, spans, options).run(), sinks)
        return out.unflatten(0, (batch, queries))

    outs = []
    for row, own in enumerate(slots.int()):
        hi = functional.relu(own.amax(1) + 1).cummax(0).values
        call = AttentionCall.checked(q[row], k[row], v[row], Spans(torch.zeros_like(hi), hi, keys), options)
        outs.append(add_sinks(*call.selecting(own, 1).run(), sinks)[0])
    return torch.stack(outs)
