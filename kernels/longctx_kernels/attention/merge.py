"""Joining attention's results over separate parts of the keys: the ring's steps, or the splits of a cache."""

import torch
from torch import Tensor

from longctx_kernels.runtime import fuses, launching_on


def merge_into(total: Tensor, total_lse: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """Join a part to `total` in place, and return their LSE. All are contiguous, and `total` is at least float32."""
    if fuses(out):
        from longctx_kernels.attention.triton.merge import merge

        with launching_on(out.device):
            return merge(total, total_lse, out, lse)
    return merge_into_twin(total, total_lse, out, lse)


def merge_into_twin(total: Tensor, total_lse: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    # A row that this part does not reach gets no share, also while it has seen nothing at all.
    share = torch.sigmoid(lse - total_lse.clamp(min=torch.finfo(lse.dtype).min))
    total.lerp_(out.to(total.dtype), share.T[:, :, None])
    return torch.logaddexp(total_lse, lse)


def add_to_sum(total: Tensor, part: Tensor) -> None:
    """Add `part` to `total`, which is contiguous, of any shape, and at least as precise."""
    if fuses(part):
        from longctx_kernels.attention.triton.merge import accumulate

        with launching_on(part.device):
            accumulate(total, part.contiguous())
    else:
        total += part.reshape(total.shape)
