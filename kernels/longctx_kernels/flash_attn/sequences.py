"""What the dense and the varlen functions share: all become one packed call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longctx_kernels.attention import dropout
from longctx_kernels.attention.api import AttentionCall
from longctx_kernels.attention.contract import Options
from longctx_kernels.attention.spans import HostLengths, SequenceSpans, cache_of, can_cache
from longctx_kernels.flash_attn.arguments import optional_softcap, reach, slopes_by_sequence, their_lse
from longctx_kernels.runtime import require


class FlashOptions(NamedTuple):
    """FlashAttention-2's options, under its names."""

    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: Sequence[int]
    softcap: float
    alibi_slopes: Tensor | None
    deterministic: bool
    return_attn_probs: bool


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    options: FlashOptions,
    dense: Sequence[int] | None = None,
) -> Any:
    """Attend on [tokens, heads, dim]. Results take the shape of a batch if `dense` gives its sequences and queries."""
    window = reach(options.causal, options.window_size)
    spans = SequenceSpans(cu_q, cu_k, *window)
    ours = Options(
        scale=options.softmax_scale,
        softcap=optional_softcap(options.softcap),
        deterministic=options.deterministic,
        dropout=options.dropout_p,
    )
    call = AttentionCall.checked(q, k, v, spans, ours)
    if dense is not None and can_cache(call.lo) and (batch := dense[0]):
        cache_of(call.lo, call.hi)[HostLengths] = HostLengths([dense[1]] * batch, [len(k) // batch] * batch, *window)
    if (slopes := slopes_by_sequence(options.alibi_slopes, len(cu_q) - 1, q)) is not None and len(slopes):
        places = spans.places(len(q))
        of_queries = slopes[places.sequence.clamp(max=len(slopes) - 1)].T.contiguous()
        call = replace(call, slopes=of_queries, diagonal=places.diagonal.int())
    out, lse = call.run()
    out = out if dense is None else out.unflatten(0, dense)
    if not options.return_attn_probs:
        return out
    return out, their_lse(lse, dense), _signed_weights(call, cu_q, cu_k, lse) if call.dropout else q.new_empty(0)


def gather_pages(k: Tensor, v: Tensor, pages: Tensor, cu_k: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """Return paged keys and values laid end to end, and then zeros up to a length that the host knows."""
    longest = min(longest, pages.shape[1] * k.shape[1])
    require((cu_k.diff() <= longest).all(), "a sequence has more keys than max_seqlen_k, or than its pages hold")
    key = torch.arange(len(pages) * longest, device=k.device)
    used = key < cu_k[-1]
    sequence = (torch.searchsorted(cu_k, key, right=True) - 1) * used
    slot = (key - cu_k[sequence]) * used
    page = pages[sequence, slot // k.shape[1]] * used
    require(((page >= 0) & (page < len(k))).all(), "block_table names a page that does not exist")
    k, v = (t[page, slot % k.shape[1]].masked_fill_(~used[:, None, None], 0) for t in (k, v))
    return k, v


@torch.no_grad()
def _signed_weights(call: AttentionCall, cu_q: Tensor, cu_k: Tensor, lse: Tensor) -> Tensor:
    """Return the weights as [batch, heads, longest queries, longest keys], negative where dropped, in O(N^2) memory."""
    assert call.seed is not None
    heads, ends = call.q.shape[1], torch.stack([cu_q, cu_k], 1)
    weights = call.q.new_zeros(len(ends) - 1, heads, *(ends.diff(dim=0).amax(0).tolist() if len(ends) > 1 else (0, 0)))
    for own, starts, stops in zip(weights, ends[:-1].tolist(), ends[1:].tolist(), strict=True):
        rows, keys = (torch.arange(*s, dtype=torch.int32, device=lse.device) for s in zip(starts, stops, strict=True))
        q, k = call.q[rows], call.k[keys].repeat_interleave(heads // call.k.shape[1], 1)
        scores = torch.einsum("qhd,khd->hqk", q.to(lse.dtype), k.to(lse.dtype)) * call.scale
        if call.softcap:
            scores = call.softcap * torch.tanh(scores / call.softcap)
        if call.slopes is not None and call.diagonal is not None:
            scores -= call.slopes[:, rows, None] * (call.diagonal[rows, None] - keys).abs()
        seen = (call.lo[rows, None] <= keys) & (keys < call.hi[rows, None])
        found = (scores - lse[:, rows, None]).exp()
        kept = dropout.kept(call.seed, call.dropout, heads, rows, keys)
        own[:, : len(rows), : len(keys)] = found.where(kept, -found).where(seen, 0)
    return weights
