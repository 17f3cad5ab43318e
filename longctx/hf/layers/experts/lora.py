"""LoRA on experts, unmerged. PEFT's own ParamWrapper would add the adapter to a copy of all experts in each pass."""

import functools
import sys
from typing import Any

from torch import Tensor, nn

from longctx._compat.peft import lora_a_takes_the_input
from longctx.hf.layers.experts.forward import is_fused_experts
from longctx.hf.layers.experts.interface import layout_of, weight_names
from longctx.hf.overrides import Forward, has_own_forward, override
from longctx_kernels.experts import Adapter
from longctx_kernels.runtime import say_once


def as_expert_lora(module: nn.Module) -> Forward | None:
    """Return the forward for `module`, if it is PEFT's wrapper of a parameter."""
    lora_layers = sys.modules.get("peft.tuners.lora.layer")  # importing PEFT is slow, and without it there are none
    return _forward if lora_layers and type(module) is lora_layers.ParamWrapper else None


def fuse_expert_lora(decoder: nn.Module) -> None:
    """Take over the wrappers that have been added since `patch`."""
    for module in decoder.modules():
        if (forward := as_expert_lora(module)) and not has_own_forward(module):
            override(module, forward)


def _forward(wrapper: Any, stock: Forward, *args: Any, **kwargs: Any) -> Tensor:
    """Hand the active adapters down to the experts, through the other weight's wrapper if there is one."""
    active = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if wrapper.disable_adapters or wrapper.merged or not active or "adapter_names" in kwargs:
        return stock(*args, **kwargs)
    experts, dropouts = wrapper.get_base_layer(), [_dropout(wrapper.lora_dropout[name]) for name in active]
    if not is_fused_experts(experts) or wrapper.parameter_name not in weight_names(experts):
        if any(dropouts):  # which PEFT would ignore
            raise NotImplementedError(f"lora_dropout cannot run on {type(experts).__name__}.{wrapper.parameter_name}")
        if wrapper.num_experts > 1:
            say_once(f"{type(experts).__name__} is not fused, so PEFT merges its adapters into a copy in each pass")
        return stock(*args, **kwargs)
    # The weights are read in the wrapper's own call, since that is how ZeRO-3 learns to gather them for it.
    adapters = [
        functools.partial(_adapter, wrapper, wrapper.lora_A[n].weight, wrapper.lora_B[n].weight, wrapper.scaling[n], p)
        for n, p in zip(active, dropouts, strict=True)
    ]
    kwargs["longctx_adapters"] = {**kwargs.get("longctx_adapters", {}), wrapper.parameter_name: adapters}
    return wrapper.base_layer(*args, **kwargs)


def _adapter(wrapper: Any, lora_a: Tensor, lora_b: Tensor, scale: float, dropout: float) -> Adapter:
    """Return views of PEFT's two matrices, which are [experts x rank, in] and [out, rank x experts]."""
    a = lora_a.unflatten(0, (wrapper.num_experts, -1))
    b = lora_b.unflatten(1, (-1, wrapper.num_experts)).permute(2, 1, 0)
    if not lora_a_takes_the_input(wrapper, layout_of(wrapper.get_base_layer()).is_transposed):
        a, b = b, a
    return Adapter(a, b, scale, dropout)


def _dropout(module: nn.Module) -> float:
    return module.p if isinstance(module, nn.Dropout) and module.training else 0.0
