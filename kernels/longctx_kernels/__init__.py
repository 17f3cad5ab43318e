"""Exact attention in O(N) memory over packed sequences. Needs torch, and Triton on a GPU."""

from longctx_kernels.attention.api import attention
from longctx_kernels.attention.spans import Spans

__all__ = ["Spans", "attention"]
