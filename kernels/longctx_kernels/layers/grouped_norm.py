"""The norms around a scan: the L2 norm of each head's queries and keys, and the gated RMSNorm of its output."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longctx_kernels.runtime import fuses, widened

L2NORM_EPS = 1e-6


class NormForm(NamedTuple):
    """An RMSNorm of each of `groups` equal parts of the last dim, which is then multiplied by `offset + weight`."""

    eps: float
    groups: int = 1
    offset: float = 0.0
    activation: Literal["silu", "sigmoid"] = "silu"  # of the gate
    gate_first: bool = False  # the gate multiplies the norm's input, as in Mamba2, and not its output


def gated_norm(x: Tensor, gate: Tensor | None, weight: Tensor | None, form: NormForm) -> Tensor:
    """Return the norm of x, in its dtype. `gate` has x's shape. No weight counts as zero, which leaves the offset."""
    if not fuses(x):
        return gated_norm_twin(x, gate, weight, form)
    from longctx_kernels.layers.triton.gated_norm import GatedNorm

    return GatedNorm.apply(x, gate, None if weight is None else weight.contiguous(), form)


def gated_norm_twin(x: Tensor, gate: Tensor | None, weight: Tensor | None, form: NormForm) -> Tensor:
    """`gated_norm` in plain PyTorch."""
    activation = functional.silu if form.activation == "silu" else torch.sigmoid
    gated = widened(x) if gate is None else widened(x) * activation(widened(gate))
    measured, gated = (t.unflatten(-1, (form.groups, -1)) for t in (gated if form.gate_first else widened(x), gated))
    out = (gated * torch.rsqrt(measured.square().mean(-1, keepdim=True) + form.eps)).flatten(-2)
    return (out * (form.offset if weight is None else form.offset + widened(weight))).to(x.dtype)


def l2_normalised(x: Tensor) -> Tensor:
    """Return x [tokens, heads, dim] with each head divided by the root of its sum of squares plus `L2NORM_EPS`."""
    _, heads, dim = x.shape
    return gated_norm(x.flatten(1), None, None, NormForm(L2NORM_EPS / dim, heads, dim**-0.5)).view(x.shape)
