"""Reading a module of transformers' experts interface, which holds all of a layer's experts in two 3D weights."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from longctx._compat.torch import buffer_slots, parameter_slots
from longctx_kernels.experts import PackedWeight

_FLAGS = ("has_gate", "has_bias", "is_transposed")  # that `use_experts_implementation` sets


def is_experts(module: nn.Module) -> bool:
    """Return whether `module` is such experts. Those of a quantization method, which also hold scales, are not."""
    if not all(flag in vars(module) for flag in _FLAGS):
        return False
    weights = weight_names(module)
    expected = {*weights, *(f"{name}_bias" for name in weights if module.has_bias)}
    own = {name: t for name, t in (parameter_slots(module) | buffer_slots(module)).items() if t is not None}
    is_unquantized = all(t.is_floating_point() and t.element_size() > 1 for t in own.values())
    return is_unquantized and {*own, *getattr(module, "parametrizations", ())} == expected


def weight_names(experts: Any) -> tuple[str, str]:
    """Return the names of the first and the second projection's weights."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def weight_of(experts: Any, name: str) -> Tensor | PackedWeight:
    """Return a weight. One in 4 bits, be it QLoRA's or in bitsandbytes' parametrization, is left packed."""
    if source := getattr(experts, "weight_sources", {}).get(name):
        return PackedWeight(tuple(source.shape), source)
    if parametrize.is_parametrized(experts, name):
        steps = experts.parametrizations[name]
        if len(steps) == 1 and hasattr(steps[0], "quant_state"):
            return PackedWeight(tuple(steps[0].quant_state.shape), steps)
    return getattr(experts, name)
