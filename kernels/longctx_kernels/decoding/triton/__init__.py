"""Decoding's Triton kernels, for every GPU. Memory's bandwidth bounds them, which plain Triton can reach."""

from longctx_kernels.decoding.triton.append import PreparedAppend, append
from longctx_kernels.decoding.triton.decode import PreparedDecode, decode

__all__ = ["PreparedAppend", "PreparedDecode", "append", "decode"]
