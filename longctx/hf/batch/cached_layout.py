"""Attention over a KV cache without gradients, as in generate(). The cache is read where it lies."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from longctx.hf.batch.documents import Documents
from longctx.hf.batch.layout import first_seen, has_gaps, query_slots, real_keys_of
from longctx.hf.batch.masks import CausalMask
from longctx_kernels import Spans
from longctx_kernels.attention.api import AttentionCall, add_sinks, check_heads, checked_scale
from longctx_kernels.attention.contract import Options
from longctx_kernels.decoding.contract import Cache, Decoding
from longctx_kernels.decoding.dispatch import decode, prepare_decode, signature

MANY_QUERIES = 256  # from here on a row fills the GPU without splitting its keys, and the training kernels are faster

_Prepared = Callable[..., tuple[Tensor, Tensor | None]]


class CachedLayout(NamedTuple):
    """Where each query's keys lie in the cache."""

    documents: Documents
    starts: Tensor  # [batch, queries]: the first slot that each sees
    real_keys: Tensor | None
    lengths: Tensor | None  # with `more`, the filled slots; a static cache counts them on the device
    more: int
    row_spans: list[Spans] | None  # for the training kernels
    prepared: dict[Hashable, _Prepared]  # by the first layer of each kind, for the rest

    @staticmethod
    def of(mask: CausalMask, query: Tensor, key: Tensor, documents: Documents, position_ids: Tensor) -> CachedLayout:
        """Return the layout that all layers with this mask share. With few queries it never waits for the device."""
        (batch, _, queries, _), keys = query.shape, key.shape[2]
        slots, real_keys = query_slots(mask, query), real_keys_of(mask, key)
        counts = real_keys.cumsum(1)  # neither a window nor a position counts padding
        own = counts[:, slots] - 1
        starts = torch.searchsorted(counts, first_seen(documents, own, own.new_zeros(()), position_ids, mask) + 1)

        row_spans = None
        if queries >= MANY_QUERIES and (mask.padding is None or not has_gaps(real_keys)):
            bounds = zip(starts.where(documents.real, slots), slots + documents.real, strict=True)
            row_spans = [Spans(lo, hi, keys) for lo, hi in bounds]
        starts = starts.where(documents.real, keys).int()
        padded = None if mask.padding is None else real_keys.contiguous()
        if isinstance(mask.first_query, Tensor):
            return CachedLayout(documents, starts, padded, slots[0].int().repeat(batch), queries, row_spans, {})
        return CachedLayout(documents, starts, padded, None, mask.first_query + queries, row_spans, {})

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options, sinks: Tensor | None) -> Tensor:
        """Take [batch, heads, tokens, dim], and return [batch, queries, heads, dim]."""
        kind = signature(query), signature(key), signature(value), options.scale, options.softcap, sinks is None
        if (prepared := self.prepared.get(kind)) is not None:
            out, lse = prepared(query, key, value, None, self.lengths, self.starts, self.real_keys, None)
        else:
            q, k, v = [(t if t.stride(3) == 1 else t.contiguous()).transpose(1, 2) for t in (query, key, value)]
            if self.row_spans is not None:
                out, lse = _attend_by_rows(q, k, v, self.row_spans, options)
            else:
                call = self._decoding(q, k, v, options)
                prepared = prepare_decode(call, wants_lse=sinks is not None)
                out, lse = decode(call) if prepared is None else prepared(*call.tensors())
                if prepared is not None and query.stride(3) == key.stride(3) == value.stride(3) == 1:
                    self.prepared[kind] = prepared
        if sinks is None or lse is None:
            return out
        return add_sinks(out.flatten(0, 1), lse, sinks)[0].view(out.shape)

    def _decoding(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Decoding:
        check_heads(q, k, v)
        cache = Cache(k, v, None, None, self.lengths, self.more)
        scale = checked_scale(q, options.scale, options.softcap)
        return Decoding(q, cache, cache.capacity, 0, scale, options.softcap, self.starts, self.real_keys)


def _attend_by_rows(q: Tensor, k: Tensor, v: Tensor, spans: list[Spans], options: Options) -> tuple[Tensor, Tensor]:
    """Run the training kernels on each row of a batch, and return what `decode` would."""
    calls = (AttentionCall.checked(q[row], k[row], v[row], own, options) for row, own in enumerate(spans))
    outs, lses = zip(*(call.run() for call in calls), strict=True)
    return (outs[0][None], lses[0]) if len(outs) == 1 else (torch.stack(outs), torch.cat(lses, 1))
