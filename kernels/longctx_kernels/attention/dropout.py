"""Dropout's mask: a hash of the seed, the head, the query and the key.

So any tile of it can be computed again, in any order, and nothing is stored. `triton/modifiers.py` does the same.
"""

import torch
from torch import Tensor

LEVELS = 2**24  # to which the probability is rounded


def draw_seed(device: torch.device) -> Tensor:
    """Draw a seed from the device's generator, which checkpointing rewinds and a CUDA graph advances."""
    return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=device)


def levels_dropped(dropout: float) -> int:
    return min(round(dropout * LEVELS), LEVELS - 1)


def kept(seed: Tensor, dropout: float, heads: int, queries: Tensor, keys: Tensor) -> Tensor:
    """Return which weights are kept, as [heads, queries, keys], for the queries and keys of these int32 numbers."""
    head = torch.arange(heads, dtype=torch.int32, device=seed.device)[:, None]
    of_rows, of_keys = _mix(_mix(_mix(seed[0]) ^ head) ^ queries), _mix(_mix(seed[1]) ^ keys)
    return _mix(of_rows[:, :, None] ^ of_keys) & (LEVELS - 1) >= levels_dropped(dropout)


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on signed words."""
    x = (x ^ (x >> 16 & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ (x >> 13 & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ (x >> 16 & 0xFFFF)
