"""Attention over selected keys on a GPU, around the kernels of the `hopper` or the `triton` backend."""
