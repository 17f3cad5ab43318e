"""Which tokens each rank holds, and what its queries see of each other rank's keys."""

import math

import torch
from torch import Tensor

from longctx_kernels import Spans

BLOCK = 256


def zigzag_indices(tokens: int, ring_size: int, ulysses_size: int, device: torch.device) -> Tensor:
    """Return each ring rank's token indices, ascending, as [ring_size, share]. Those from `tokens` on are padding.

    Small blocks go to the ranks in a zigzag (0 1 2 2 1 0 0 1 ...), which gives every rank an equal part of any
    causal document. A share divides by `ulysses_size`.
    """
    rounds = max(math.ceil(tokens / (2 * ring_size * BLOCK)), 1)
    block = max(math.ceil(tokens / (2 * ring_size * rounds * ulysses_size)), 1) * ulysses_size
    there, back = (
        torch.arange(rounds * 2 * ring_size * block, device=device).view(rounds, 2, ring_size, block).unbind(1)
    )
    return torch.stack([there, back.flip(1)], 1).permute(2, 0, 1, 3).reshape(ring_size, -1).contiguous()


def ring_spans(spans: Spans, indices: Tensor, rank: int) -> list[Spans | None]:
    """Return `rank`'s spans against each rank's keys, or None where they hold no key.

    `indices` are the `zigzag_indices`. It waits for the device once.
    """
    queries = indices[rank]
    inside = queries.clamp(max=len(spans.lo) - 1)
    lo, hi = (
        torch.searchsorted(indices, bound[inside].where(queries == inside, spans.keys).long().repeat(len(indices), 1))
        for bound in (spans.lo, spans.hi)
    )
    reached = (hi > lo).any(1).tolist()
    return [Spans(lo[i], hi[i], indices.shape[1]) if sees else None for i, sees in enumerate(reached)]
