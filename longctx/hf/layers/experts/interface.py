"""Reading a module that holds all of a layer's experts in two 3D weights, as in transformers' experts interface."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from longctx._compat.experts import interface_activation
from longctx._compat.torch import buffer_slots, parameter_slots
from longctx_kernels.experts import PackedWeight


class Layout(NamedTuple):
    """The attributes that `use_experts_implementation` sets. The defaults are those of Llama 4, which has none."""

    has_gate: bool = True
    has_bias: bool = False
    is_transposed: bool = True


def is_experts(module: nn.Module) -> bool:
    """Return whether `module` is such experts. Those of a quantization method, which also hold scales, are not."""
    if not (_is_in_interface(module) or takes_sorted_rows(module)):
        return False
    weights = weight_names(module)
    expected = {*weights, *(f"{name}_bias" for name in weights if layout_of(module).has_bias)}
    own = {name: t for name, t in (parameter_slots(module) | buffer_slots(module)).items() if t is not None}
    is_unquantized = all(t.is_floating_point() and t.element_size() > 1 for t in own.values())
    return is_unquantized and {*own, *getattr(module, "parametrizations", ())} == expected


def takes_sorted_rows(module: nn.Module) -> bool:
    """Return whether `module` looks like Llama 4's experts, whose one input has equally many rows for each in turn."""
    if _is_in_interface(module) or not all(hasattr(module, name) for name in ("num_experts", "hidden_size", "act_fn")):
        return False
    return len(inspect.signature(type(module).forward).parameters) == 2


def layout_of(experts: nn.Module) -> Layout:
    return Layout(*(getattr(experts, flag) for flag in Layout._fields)) if _is_in_interface(experts) else Layout()


def activation_of(experts: Any) -> Callable[[Tensor], Tensor]:
    """Return the function that the experts apply between their two projections."""

    def gated(projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, -1)
        return experts.act_fn(gate) * up

    return interface_activation(experts) if _is_in_interface(experts) else gated


def weight_names(experts: nn.Module) -> tuple[str, str]:
    """Return the names of the first and the second projection's weights."""
    return "gate_up_proj" if layout_of(experts).has_gate else "up_proj", "down_proj"


def weight_of(experts: Any, name: str) -> Tensor | PackedWeight:
    """Return a weight. One in 4 bits, be it QLoRA's or in bitsandbytes' parametrization, is left packed."""
    if source := getattr(experts, "weight_sources", {}).get(name):
        return PackedWeight(tuple(source.shape), source)
    if parametrize.is_parametrized(experts, name):
        steps = experts.parametrizations[name]
        if len(steps) == 1 and hasattr(steps[0], "quant_state"):
            return PackedWeight(tuple(steps[0].quant_state.shape), steps)
    return getattr(experts, name)


def _is_in_interface(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in Layout._fields)
