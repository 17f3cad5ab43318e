"""From a padded, packed or cached [batch, tokens] to the flat sequence and spans that the kernels take."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longctx.hf.batch.documents import Documents, text_positions
from longctx.hf.batch.masks import CausalMask
from longctx_kernels import Spans


class Layout(NamedTuple):
    """A batch whose rows lie end to end. Only when a row has padding inside it are the real tokens gathered."""

    documents: Documents
    spans: Spans
    real_queries: Tensor | None
    real_keys: Tensor | None

    @staticmethod
    def of(mask: CausalMask, query: Tensor, key: Tensor, documents: Documents, position_ids: Tensor) -> Layout:
        """Return the layout for q and k of [batch, heads, tokens, dim]. A padding mask costs a wait for the device."""
        (batch, _, keys, _), slots, real_keys = key.shape, query_slots(mask, query), real_keys_of(mask, key)
        gather = mask.padding is not None and has_gaps(real_keys)

        counted = real_keys if gather else torch.ones_like(real_keys)
        number = counted.flatten().cumsum(0).view(batch, keys) - counted.long()
        own = number[:, slots]
        row_start = number.gather(1, real_keys.byte().argmax(1, keepdim=True))
        lo = first_seen(documents, own, row_start, position_ids, mask)
        lo, hi = lo.where(documents.real, own).flatten(), (own + documents.real).flatten()
        if not gather:
            return Layout(documents, Spans(lo, hi, batch * keys), None, None)
        query_rows, key_rows = (real.flatten().nonzero()[:, 0] for real in (documents.real, real_keys))
        return Layout(documents, Spans(lo[query_rows], hi[query_rows], len(key_rows)), query_rows, key_rows)

    def flatten(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (query, key, value))
        if self.real_queries is None:
            return q, k, v
        return q[self.real_queries], k[self.real_keys], v[self.real_keys]

    def unflatten(self, out: Tensor) -> Tensor:
        """Return `out` as [batch, tokens, heads, dim], with zeros at padding."""
        real = self.documents.real
        if self.real_queries is not None:
            out = out.new_zeros(real.numel(), *out.shape[1:]).index_copy(0, self.real_queries, out)
        return out.unflatten(0, real.shape)


def first_seen(documents: Documents, own: Tensor, row_start: Tensor, position_ids: Tensor, mask: CausalMask) -> Tensor:
    """Return the first key that each query sees. `own` numbers each query's key, and `row_start` its row's first."""
    # A row's first query may go on with a cached document, which began as many tokens back as its position.
    continued = torch.maximum(row_start, own - text_positions(position_ids).to(own.device).clamp(min=0))
    start = torch.where(documents.begins.cumsum(1) == 1, continued, own)
    lo = start.where(documents.begins, 0).cummax(1).values
    if mask.chunk is not None:
        return torch.maximum(lo, own - query_offsets(documents, position_ids, mask) % mask.chunk)
    return lo if mask.window is None else torch.maximum(lo, own + 1 - mask.window)


def query_offsets(documents: Documents, position_ids: Tensor, mask: CausalMask) -> Tensor:
    """Return how many real tokens of its document come before each query, in this call or in the cache."""
    device = documents.real.device
    cached = torch.as_tensor(mask.first_key + mask.first_query, device=device)
    if mask.padding is not None:
        is_cached = torch.arange(mask.padding.shape[1], device=device) < cached
        cached = (mask.padding.to(device) * is_cached).sum(1, keepdim=True)
    offsets = documents.offsets()
    continued = torch.minimum(cached, text_positions(position_ids).to(device) - offsets).clamp(min=0)
    return offsets + continued * (documents.begins.cumsum(1) == 1)


def query_slots(mask: CausalMask, query: Tensor) -> Tensor:
    first = mask.first_query.to(query.device) if isinstance(mask.first_query, Tensor) else mask.first_query
    return torch.arange(query.shape[2], device=query.device) + first


def real_keys_of(mask: CausalMask, key: Tensor) -> Tensor:
    (batch, _, keys, _), device = key.shape, key.device
    if mask.padding is None:
        return torch.ones(batch, keys, dtype=torch.bool, device=device)
    real = mask.padding[:, mask.first_key : mask.first_key + keys].to(device)
    return functional.pad(real, (0, keys - real.shape[1]))  # a static cache is longer than the mask


def has_gaps(real: Tensor) -> bool:
    """Return whether any row has padding between real tokens."""
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    return bool((runs > 1).any())
