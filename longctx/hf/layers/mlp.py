"""Fused MLPs (SwiGLU, GeGLU and squared ReLU), which can also run in tiles."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import Tensor, nn

from longctx._compat.torch import child_slots, parameter_slots, shallow_copy
from longctx.hf.implicit_state import current_layer
from longctx.hf.layers.lora import project
from longctx.hf.layers.probing import agrees
from longctx.hf.model_info import LayerShape
from longctx.hf.overrides import Forward, replacement_of
from longctx.memory.layer_plan import Activations
from longctx.memory.tiles import tiled
from longctx_kernels.layers import pointwise
from longctx_kernels.layers.pointwise import Activation

_PROJECTIONS = ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})
_UNFUSED = 2.2  # times the memory of a fused MLP


def as_mlp(module: nn.Module) -> Forward | None:
    """Return the fused forward for `module`, if it is an MLP with an activation that has a kernel."""
    names = {name for name in child_slots(module) if name.endswith("_proj")}
    others = {name: child for name, child in child_slots(module).items() if name not in names}
    has_weights = parameter_slots(module) or any(list(c.parameters()) for c in others.values() if c is not None)
    if names not in _PROJECTIONS or has_weights or len(inspect.signature(module.forward).parameters) != 1:
        return None
    widths = {"gate_proj": (8, 64), "up_proj": (8, 64), "gate_up_proj": (8, 128), "down_proj": (64, 8)}
    projections = {name: nn.Linear(*widths[name]) for name in sorted(names)}
    probe = shallow_copy(module, children=copy.deepcopy(others) | projections).train()  # so that any dropout shows
    x = torch.randn(1, 3, 8) * torch.tensor([[1.0], [10.0], [1000.0]])  # large values reveal a clamp
    for activation in get_args(Activation):
        if agrees(lambda: probe.forward(x), _mlp(probe, x, activation, pointwise.gated_twin)):
            return functools.partial(_fused_mlp, activation)
    return None


def activations(layer: nn.Module, shape: LayerShape) -> Activations:
    """Return the share of the layer's dense MLPs, which include shared experts."""
    modules = dict(layer.named_modules())
    width: float = sum(getattr(m, "in_features", 0) for path, m in modules.items() if path.endswith(".down_proj"))
    if not width and not any("experts" in path or path == "mixer" for path in modules):  # an MLP by other names
        width = shape.mlp_width
    if not any(map(is_fused_mlp, modules.values())):
        width *= _UNFUSED
    elif not any(path.endswith(("gate_proj", "gate_up_proj")) for path in modules):
        return Activations(rest=2 * width, in_mlp=3 * width)  # the activation's input, and the gradient on each side
    return Activations(rest=3 * width, in_mlp=5 * width)  # gate, up, and the gradients of both and of their product


def is_fused_mlp(module: nn.Module) -> bool:
    return getattr(replacement_of(module), "func", None) is _fused_mlp


def _fused_mlp(activation: Activation, module: nn.Module, _stock: Forward, *args: Tensor, **kwargs: Tensor) -> Tensor:
    (x,) = *args, *kwargs.values()
    mlp = functools.partial(_mlp, module, activation=activation, gated=pointwise.gated)
    layer = current_layer() if torch.is_grad_enabled() else None
    return mlp(x) if layer is None or layer.mlp_tiles == 1 else tiled(mlp, x, layer.mlp_tiles)


def _mlp(module: Any, x: Tensor, activation: Activation, gated: Callable[..., Tensor]) -> Tensor:
    if "gate_up_proj" in child_slots(module):
        return module.down_proj(gated(*module.gate_up_proj(x).chunk(2, -1), activation))
    if "gate_proj" in child_slots(module):
        return module.down_proj(gated(*project(x, module.gate_proj, module.up_proj), activation))
    return module.down_proj(gated(module.up_proj(x), None, activation))
