"""FlashAttention-2's Python interface, with its names, argument order and meaning, over longctx's kernels."""
