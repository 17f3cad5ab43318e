"""The `triton` backend: portable FlashAttention-2 kernels, deterministic in both directions."""

from longctx_kernels.attention.triton.backward import backward
from longctx_kernels.attention.triton.forward import forward

__all__ = ["backward", "forward"]
