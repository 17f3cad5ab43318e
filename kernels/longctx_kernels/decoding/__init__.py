"""Flash-decoding: attention over a KV cache, read where it lies. There is no backward."""
