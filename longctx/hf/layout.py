"""From a padded, packed or cached [batch, tokens] to the flat sequence and spans that the kernels take."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longctx.hf.documents import Documents, text_positions
from longctx.hf.masks import CausalMask
from longctx_kernels import Spans


class Layout(NamedTuple):
    """Rows lie end to end. Only when a row has padding inside it are the real tokens gathered."""

    documents: Documents
    spans: Spans
    real_queries: Tensor | None
    real_keys: Tensor | None

    @staticmethod
    def of(mask: CausalMask, query: Tensor, key: Tensor, position_ids: Tensor, cu_seq_lens: Tensor | None) -> Layout:
        """`query` and `key` are [batch, heads, tokens, dim]. A padding mask costs one wait for the device."""
        (batch, _, queries, _), keys, device = query.shape, key.shape[2], query.device
        first_query = mask.first_query.to(device) if isinstance(mask.first_query, Tensor) else mask.first_query
        slots = torch.arange(queries, device=device) + first_query
        real_keys = _real_keys(mask, batch, keys, device)
        documents = Documents.find(real_keys[:, slots], position_ids, cu_seq_lens)
        gather = mask.padding is not None and has_gaps(real_keys)

        counted = real_keys if gather else torch.ones_like(real_keys)
        number = counted.flatten().cumsum(0).view(batch, keys) - counted.long()
        own = number[:, slots]
        # A row's first query may go on with a cached document, which began as many tokens back as its position.
        row_start = number.gather(1, real_keys.byte().argmax(1, keepdim=True))
        continued = torch.maximum(row_start, own - text_positions(position_ids).to(device).clamp(min=0))
        start = torch.where(documents.begins.cumsum(1) == 1, continued, own)
        lo = start.where(documents.begins, 0).cummax(1).values
        if mask.window is not None:
            lo = torch.maximum(lo, own + 1 - mask.window)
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
        """To [batch, tokens, heads, dim], with zeros at padding."""
        real = self.documents.real
        if self.real_queries is not None:
            out = out.new_zeros(real.numel(), *out.shape[1:]).index_copy(0, self.real_queries, out)
        return out.unflatten(0, real.shape)


def _real_keys(mask: CausalMask, batch: int, keys: int, device: torch.device) -> Tensor:
    if mask.padding is None:
        return torch.ones(batch, keys, dtype=torch.bool, device=device)
    real = mask.padding[:, mask.first_key : mask.first_key + keys].to(device)
    return functional.pad(real, (0, keys - real.shape[1]))  # a static cache is longer than the mask


def has_gaps(real: Tensor) -> bool:
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    return bool((runs > 1).any())
