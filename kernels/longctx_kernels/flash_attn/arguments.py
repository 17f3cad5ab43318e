"""From FlashAttention-2's conventions to ours."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from longctx_kernels.attention.spans import MAX_TOKENS
from longctx_kernels.runtime import wants_gradient


def reach(causal: bool, window_size: Sequence[int]) -> tuple[int, int]:
    """Return how many keys a query sees before its diagonal, and after it. A negative size is no limit."""
    if len(window_size) != 2:
        raise ValueError(f"window_size must be (left, right), not {window_size}")
    before, after = (MAX_TOKENS if size < 0 else min(operator.index(size), MAX_TOKENS) for size in window_size)
    return before, 0 if causal else after


def optional_softcap(softcap: float) -> float | None:
    return None if softcap <= 0 else float(softcap)


def slopes_by_sequence(alibi_slopes: Tensor | None, batch: int, q: Tensor) -> Tensor | None:
    """Return the ALiBi slopes as [batch, heads], in float32."""
    if alibi_slopes is None:
        return None
    heads = q.shape[-2]
    if tuple(alibi_slopes.shape) not in ((heads,), (batch, heads)) or alibi_slopes.device != q.device:
        raise ValueError(
            f"alibi_slopes must be [{heads}] or [{batch}, {heads}] on {q.device}, "
            f"not {list(alibi_slopes.shape)} on {alibi_slopes.device}"
        )
    if wants_gradient(alibi_slopes):
        raise NotImplementedError("alibi_slopes get no gradient; detach them")
    return alibi_slopes.float().expand(batch, heads).contiguous()


def indices(name: str, tensor: Tensor | None, batch: int, q: Tensor, ndim: int = 1) -> Tensor | None:
    """Check an integer, or a row of them, for each sequence, and return them as contiguous int32."""
    if tensor is None:
        return None
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be an int32 or int64 tensor")
    if tensor.ndim != ndim or len(tensor) != batch or tensor.device != q.device:
        wanted = f"[{batch}]" if ndim == 1 else f"[{batch}, pages]"
        raise ValueError(f"{name} must be {wanted} on {q.device}, not {list(tensor.shape)} on {tensor.device}")
    return tensor.int().contiguous()


def check_batched(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.ndim != 4:
            raise ValueError(f"{name} must be [batch, tokens, heads, dim], not {list(tensor.shape)}")


def unpacked(name: str, packed: Tensor, ndim: int) -> tuple[Tensor, ...]:
    """Split a tensor that packs "qkv" or "kv", as `name` says."""
    if packed.ndim != ndim or packed.shape[-3] != len(name):
        tokens = "batch, tokens" if ndim == 5 else "tokens"
        raise ValueError(f"{name} must be [{tokens}, {len(name)}, heads, dim], not {list(packed.shape)}")
    return packed.unbind(-3)


def their_lse(lse: Tensor, batch_and_queries: Sequence[int] | None = None) -> Tensor:
    """Return the LSE as FlashAttention-2 does: +inf for a query that sees no key, and a batch before the heads."""
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)
    return lse if batch_and_queries is None else lse.unflatten(1, batch_and_queries).transpose(0, 1).contiguous()
