"""Triton kernels for `longctx_kernels.layers`. They compute in float32, with 64-bit offsets."""
