"""The `hopper` backend: warp-specialised Gluon kernels on TMA and WGMMA, for the H100 and H200."""

from longctx_kernels.attention.hopper.backward import backward
from longctx_kernels.attention.hopper.forward import forward

__all__ = ["backward", "forward"]
