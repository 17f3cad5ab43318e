"""Decoding's Triton kernels, for every GPU. Memory's bandwidth bounds them, which plain Triton can reach."""

from longctx_kernels.decoding.triton.append import append
from longctx_kernels.decoding.triton.decode import decode

__all__ = ["append", "decode"]
