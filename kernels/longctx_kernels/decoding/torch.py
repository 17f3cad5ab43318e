"""Decoding in plain PyTorch, a sequence and a tile at a time. On a GPU it waits for the device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from longctx_kernels.attention.merge import merge_into_twin
from longctx_kernels.attention.torch import KEY_TILE, QUERY_TILE
from longctx_kernels.decoding.contract import Cache, Decoding, Rotary
from longctx_kernels.decoding.dispatch import empty_results


def decode(call: Decoding) -> tuple[Tensor, Tensor]:
    q, cache = call[:2]
    out, lse = empty_results(q, cache.v)
    lse_by_sequence = lse.view(-1, *q.shape[:2])
    with torch.autocast(q.device.type, enabled=False):
        for sequence, end in enumerate(_ends(cache, len(q))):
            for first in range(0, q.shape[1], QUERY_TILE):
                rows = slice(first, first + QUERY_TILE)
                total, total_lse = out[sequence, rows].to(lse.dtype).zero_(), lse_by_sequence[:, sequence, rows]
                total_lse.fill_(-torch.inf if 0 <= end <= cache.capacity else torch.nan)
                for part, part_lse in _parts(call, sequence, min(end, cache.capacity), rows):
                    total_lse.copy_(merge_into_twin(total, total_lse, part, part_lse))
                out[sequence, rows] = total.masked_fill_(total_lse.isnan().T[:, :, None], torch.nan)
    return out, lse


def _parts(call: Decoding, sequence: int, end: int, rows: slice) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield `out` and `lse` over each tile of the slots that these queries see."""
    (_, queries, heads, dim), cache, device = call.q.shape, call.cache, call.q.device
    exact, kv_heads = torch.promote_types(call.q.dtype, torch.float32), cache.k.shape[2]
    q = call.q[sequence, rows].transpose(0, 1).to(exact).reshape(kv_heads, -1, dim)
    diagonal = torch.arange(end - queries, end, device=device)[rows, None]
    lo, hi = (diagonal - call.before).clamp(min=0), (diagonal + call.after + 1).clamp(max=end)
    if call.starts is not None:
        lo = torch.maximum(lo, call.starts[sequence, rows, None])
    start, stop = int(lo.min()), int(hi.max())
    tile = max(1, min(KEY_TILE, -((start - stop) // max(call.splits, 1))))
    for first in range(start, stop, tile):
        slots = torch.arange(first, min(first + tile, stop), device=device)
        stored, within, exists = _addresses(cache, sequence, slots)
        k, v = (t[stored, within].transpose(0, 1).to(exact) for t in (cache.k, cache.v))
        scores = (q @ k.mT).view(heads, -1, len(slots)) * call.scale
        if call.softcap:
            scores = call.softcap * torch.tanh(scores / call.softcap)
        if call.slopes is not None:
            scores -= call.slopes[sequence, :, None, None].to(exact) * (diagonal - slots).abs()
        seen = (lo <= slots) & (slots < hi) & (True if call.real is None else call.real[sequence, slots])
        scores.masked_fill_(~exists, torch.nan).masked_fill_(~seen, -torch.inf)
        weights = scores.softmax(2).masked_fill_(~seen, 0)
        out = weights.view(kv_heads, -1, len(slots)) @ v
        yield out.view(heads, -1, v.shape[2]).transpose(0, 1), scores.logsumexp(2)


def append(cache: Cache, k: Tensor, v: Tensor, q: Tensor, rotary: Rotary | None) -> Tensor | None:
    ends = torch.tensor(_ends(cache, len(q)), device=q.device, dtype=torch.int64)[:, None]
    slots = ends + torch.arange(k.shape[1], device=q.device)
    k = k if rotary is None else _rotated(k, rotary, slots)
    for sequence, own in enumerate(slots):
        stored, within, exists = _addresses(cache, sequence, own)
        for target, new in ((cache.k, k), (cache.v, v)):
            target[stored[exists], within[exists]] = new[sequence, exists]
    if rotary is None:
        return None
    return _rotated(q, rotary, ends + torch.arange(q.shape[1], device=q.device) * rotary.queries_advance)


def _ends(cache: Cache, batch: int) -> list[int]:
    return [length + cache.more for length in ([0] * batch if cache.lengths is None else cache.lengths.tolist())]


def _addresses(cache: Cache, sequence: int, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each slot's row or page, its place in that, and whether it exists. If not, its address is harmless."""
    exists = (slots >= 0) & (slots < cache.capacity)
    slots = slots * exists
    if cache.pages is not None:
        stored = cache.pages[sequence, slots // cache.k.shape[1]]
    else:
        stored = torch.zeros_like(slots) + (sequence if cache.rows is None else cache.rows[sequence])
    exists &= (stored >= 0) & (stored < len(cache.k))
    return stored * exists, slots % cache.k.shape[1], exists


def _rotated(x: Tensor, rotary: Rotary, slots: Tensor) -> Tensor:
    pairs, known = rotary.cos.shape[1], ((slots >= 0) & (slots < len(rotary.cos)))
    exact = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (t[slots * known].to(exact).where(known[..., None], torch.nan)[:, :, None] for t in rotary[:2])
    left, right = slice(0, pairs), slice(pairs, 2 * pairs)
    if rotary.interleaved:
        left, right = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    rotated = x.clone(memory_format=torch.contiguous_format)
    rotated[..., left] = x[..., left] * cos - x[..., right] * sin
    rotated[..., right] = x[..., right] * cos + x[..., left] * sin
    return rotated
