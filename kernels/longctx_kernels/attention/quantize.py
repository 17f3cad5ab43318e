"""How `fp8=True` rounds, in plain PyTorch. The `hopper` backend's kernels do the same.

Q and K are rotated, which spreads a large channel over all of them and changes no score, and become INT8. V and the
output's gradient become FP8. A scale serves one head of the tokens that lie in one block and in one document.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 128
INT8, FP8 = torch.int8, torch.float8_e4m3fn
LARGEST = {INT8: 127.0, FP8: 448.0}
SMALLEST_TOP = 2.0**-100  # stands in for a top of 0, and can still be divided by


class Quantized(NamedTuple):
    values: Tensor  # [tokens, heads, width]
    scales: Tensor  # [heads, tokens], in float32 and padded to whole blocks

    def dequantized(self) -> Tensor:
        return self.values.float() * self.scales.T[: len(self.values), :, None]


def padded_width(dim: int) -> int:
    return max(64, 1 << (dim - 1).bit_length())


def quantize(x: Tensor, lo: Tensor, hi: Tensor, dtype: torch.dtype) -> Quantized:
    """Round x to 8 bits. `lo` and `hi` are the spans of x's own tokens: a query's keys, or a key's queries."""
    tokens, heads, dim = x.shape
    width, padding = padded_width(dim), -tokens % BLOCK
    x = functional.pad(x.float(), (0, width - dim))
    if dtype == INT8:
        x = x @ rotation(width, x.device) * width**-0.5

    # Where neighbours' spans share nothing, a document ends. No span on the other side then holds both.
    starts = torch.arange(tokens, device=x.device) % BLOCK == 0
    starts[1:] |= hi[: tokens - 1] <= lo[1:tokens]
    pieces = (starts.cumsum(0) - 1)[:, None].expand(-1, heads)
    tops = x.new_full((tokens, heads), SMALLEST_TOP).scatter_reduce_(0, pieces, x.abs().amax(2), "amax")
    scales = tops.gather(0, pieces) / LARGEST[dtype]
    x = x / scales[:, :, None]
    return Quantized((x.round() if dtype == INT8 else x).to(dtype), functional.pad(scales.T, (0, padding)))


def round_weights(weights: Tensor) -> Tensor:
    """Round softmax weights to FP8, a block of keys at a time, so that each row's largest in a block is exact."""
    keys = weights.shape[-1]
    blocks = functional.pad(weights, (0, -keys % BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = blocks.amax(-1, keepdim=True).clamp(min=SMALLEST_TOP) / LARGEST[FP8]
    return ((blocks / scales).to(FP8).to(weights.dtype) * scales).flatten(-2)[..., :keys]


def rotation(width: int, device: torch.device) -> Tensor:
    """Return a Hadamard matrix of 1 and -1, whose rows have fixed pseudo-random signs."""
    index = torch.arange(width, device=device)
    bits = index[:, None] & index
    for shift in (4, 2, 1):
        bits ^= bits >> shift
    return 1.0 - 2.0 * ((bits ^ (index**2 * 30011 >> 15)[:, None]) & 1).float()
