"""Rounding trained weights to bfloat16 without losing what they have learnt."""

import zlib

import numpy as np
import torch
from torch import Tensor

_VALUES_AT_ONCE = 2**22


def rounded(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Return a CPU tensor in `dtype`. To bfloat16 it is rounded stochastically, and alike whenever `name` is the same.

    Fine-tuning moves most weights by less than half of bfloat16's spacing, so rounding to nearest would put them back
    where they started. Rounded up or down in proportion, they are right on average, and exact values stay as they are.
    """
    if dtype != torch.bfloat16 or weight.dtype == dtype:
        return weight.to(dtype)
    generator = np.random.PCG64(zlib.crc32(name.encode()))  # whose stream, unlike PyTorch's, is fixed across versions
    result = torch.empty(weight.shape, dtype=dtype)
    for part, out in zip(weight.flatten().split(_VALUES_AT_ONCE), result.view(-1).split(_VALUES_AT_ONCE), strict=True):
        noise = generator.random_raw(-(-len(part) // 4)).view(np.uint16)[: len(part)].astype(np.int32)
        out.view(torch.int16).copy_((part.float().view(torch.int32) + torch.from_numpy(noise)) >> 16)
    return result
