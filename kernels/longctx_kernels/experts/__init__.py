"""The experts of a mixture-of-experts layer, with unmerged LoRA. Routers and shared experts are the caller's."""

from longctx_kernels.experts.activation import Activation
from longctx_kernels.experts.api import Adapter, Experts, Projection, apply_experts
from longctx_kernels.experts.product import PackedWeight

__all__ = ["Activation", "Adapter", "Experts", "PackedWeight", "Projection", "apply_experts"]
