"""Fused experts for every model that uses transformers' experts interface, with PEFT's LoRA on them unmerged."""

from longctx.hf.layers.experts.forward import activations, as_experts, is_fused_experts
from longctx.hf.layers.experts.interface import is_experts
from longctx.hf.layers.experts.lora import as_expert_lora, fuse_expert_lora
from longctx.hf.layers.experts.router import as_router
from longctx.hf.layers.experts.sorted_rows import as_block_of_all_experts

__all__ = [
    "activations",
    "as_block_of_all_experts",
    "as_expert_lora",
    "as_experts",
    "as_router",
    "fuse_expert_lora",
    "is_experts",
    "is_fused_experts",
]
