"""The `hopper` backend: warp-specialised Gluon kernels on TMA and WGMMA, for the H100 and H200."""

from longctx_kernels.attention.contract import Kernels
from longctx_kernels.attention.hopper.limits import is_default_on, why_not

__all__ = ["is_default_on", "load", "why_not"]


def load() -> Kernels:
    """Import the kernels, which needs Triton and Gluon, and return them."""
    from longctx_kernels.attention.hopper.backward.plan import BackwardInParts, backward
    from longctx_kernels.attention.hopper.forward.kernel import forward

    return Kernels(forward, backward, BackwardInParts)
