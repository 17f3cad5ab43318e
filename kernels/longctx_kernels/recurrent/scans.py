"""The gated delta rule, KDA and Mamba2's scan. Each returns its output, and the final states if asked for.

An output has the dtype of the values. States are float32, or float64 for such inputs.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from longctx_kernels.recurrent import twin
from longctx_kernels.recurrent.boundaries import Boundaries


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, boundaries: Boundaries, *, l2norm: bool = False,
    initial_state: Tensor | None = None, return_state: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Run the gated delta rule on q, k [T, Hk, K] and v [T, H, V], with log-decays g and rates beta [T, H]."""
    return kda(
        q, k, v, g[..., None], beta, boundaries, l2norm=l2norm, initial_state=initial_state, return_state=return_state
    )


def kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, boundaries: Boundaries, *, l2norm: bool = False,
    initial_state: Tensor | None = None, return_state: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Run Kimi delta attention: the gated delta rule with a log-decay for each channel of the keys, g [T, H, K]."""
    boundaries.check(v)
    return twin.scan(
        q, k, v, g, beta, boundaries, scale=k.shape[-1] ** -0.5, l2norm=l2norm, initial_state=initial_state,
        return_state=return_state,
    )  # fmt: skip


def mamba2_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, boundaries: Boundaries, *, D: Tensor | None = None,
    dt_bias: Tensor | None = None, dt_softplus: bool = False, dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: Tensor | None = None, return_state: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Run Mamba2's scan on x [T, H, P], with steps dt [T, H], rates A [H], and B, C [T, groups, N]."""
    boundaries.check(x)
    dt = dt.to(torch.promote_types(dt.dtype, torch.float32))
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)[..., None]
    out, state = twin.scan(
        C, B, x * dt, dt * A[:, None], None, boundaries, scale=1.0, return_state=return_state,
        initial_state=None if initial_state is None else initial_state.mT,
    )  # fmt: skip
    out = out if D is None else out + x * D[:, None].to(out.dtype)
    return out.to(x.dtype), None if state is None else state.mT
