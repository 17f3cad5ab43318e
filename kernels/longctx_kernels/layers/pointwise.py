"""RMSNorm, RoPE and gated activations. Each returns the dtype of its first argument.

In a decoding step the host sets the pace, so there they take whichever way is launched soonest.
"""

import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from longctx_kernels.layers.grouped_norm import NormForm, gated_norm
from longctx_kernels.runtime import fuses, launch_bound, widened

Activation = Literal["silu", "gelu_tanh", "relu2", "sigmoid"]

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
}


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, residual: Tensor | None = None,
    scalar: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Normalise the last dim, and multiply it by `offset + weight` if there is a weight.

    Then add `residual`, which is like x, and multiply the sum by `scalar`, a constant of one element.
    """
    alone = residual is None and scalar is None
    if alone and launch_bound(x) and (weight is None or (offset == 0 and x.dtype == weight.dtype)):
        out = torch.rms_norm(x, x.shape[-1:], weight, eps)
        return out if out.dtype == x.dtype else out.to(x.dtype)  # autocast may widen it
    if not fuses(x):
        return rms_norm_twin(x, weight, eps, offset, residual, scalar)
    from longctx_kernels.layers.triton.rms_norm import RMSNorm, normalised

    run = RMSNorm.apply if torch.is_grad_enabled() else normalised
    weight, residual = (None if t is None else t.contiguous() for t in (weight, residual))
    if alone and x.ndim == 4 and x.transpose(1, 2).is_contiguous():  # a heads-first view needs no copy
        return run(x.transpose(1, 2), weight, eps, offset, None, None).transpose(1, 2)
    if alone and weight is not None and not x.is_contiguous():  # such as queries that lie between their gates
        return gated_norm(x, None, weight, NormForm(eps, offset=offset))
    return run(x.contiguous(), weight, eps, offset, residual, scalar)


def rms_norm_twin(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, residual: Tensor | None = None,
    scalar: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`rms_norm` in plain PyTorch."""
    out = widened(x)
    out = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + eps)
    out = out if weight is None else out * (offset + widened(weight))
    out = out if residual is None else out + residual
    return (out if scalar is None else out * scalar).to(x.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate x [batch, heads, tokens, dim] by constant cos and sin [batch or 1, tokens, width].

    Dim i pairs with dim i + width / 2, and dims from `width` on pass through.
    """
    if not fuses(x):
        return rope_twin(x, cos, sin)
    from longctx_kernels.layers.triton.rope import Rope, rotated

    return (Rope.apply if torch.is_grad_enabled() else rotated)(x, cos, sin)


def rope_both(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Rotate q and k, in one launch if they are small."""
    if launch_bound(q) and q.dtype == k.dtype and q.shape[0] == k.shape[0]:
        return rope(torch.cat([q, k], 1), cos, sin).split_with_sizes([q.shape[1], k.shape[1]], 1)
    return rope(q, cos, sin), rope(k, cos, sin)


def rope_twin(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    turning = widened(x[..., :width])
    first, second = turning.chunk(2, -1)
    turned = turning * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
    return torch.cat([turned.to(x.dtype), x[..., width:]], -1)


def gated(gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    """Return activation(gate) * up, as in SwiGLU or attention's output gate. Without `up`, return the activation."""
    if launch_bound(gate) or not fuses(gate):
        return gated_twin(gate, up, activation)
    from longctx_kernels.layers.triton.gated import Gated

    return Gated.apply(gate, up, activation)


def gated_twin(gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    """`gated` in plain PyTorch."""
    activated = _ACTIVATIONS[activation](gate)
    return activated if up is None else activated * up
