"""The rest of a decoder, fused: norms, RoPE, gated activations and the loss. Internal to longctx.

Each has a Triton kernel, and a PyTorch twin that runs wherever the kernel cannot.
"""
