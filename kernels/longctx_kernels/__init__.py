"""Exact attention in O(N) memory over packed sequences. Needs torch, and Triton on a GPU."""

from longctx_kernels.attention.api import attention
from longctx_kernels.attention.spans import Spans
from longctx_kernels.flash_attn.functions import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from longctx_kernels.flash_attn.kvcache import flash_attn_with_kvcache
from longctx_kernels.indexer import select_keys

__all__ = [
    "Spans",
    "attention",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "select_keys",
]
