"""Fused norms, residuals, MLPs and RoPE, for whichever modules compute the same thing.

A module is recognised by running it on a few small CPU tensors, never by its name. Any other is left as it is.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import Tensor, nn

from longctx.hf.layers.norm import as_norm, as_sandwich_layer
from longctx.hf.layers.probing import agrees, stand_in
from longctx.hf.layers.rope import with_fused_rope
from longctx.hf.overrides import Forward, has_own_forward, override, replacement_of
from longctx.memory.recompute import mlp_tiles
from longctx.memory.tiles import tiled
from longctx_kernels.layers import pointwise
from longctx_kernels.layers.pointwise import Activation

_PROJECTIONS = ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"})


def fuse(decoder: nn.Module) -> None:
    """Give each module that a rule recognises its fused forward, in place."""
    rules = as_norm, _as_mlp, as_sandwich_layer, with_fused_rope
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        for module in decoder.modules():
            if not has_own_forward(module) and (fused := next(filter(None, (rule(module) for rule in rules)), None)):
                override(module, fused)


def _as_mlp(module: Any) -> Forward | None:
    """Return the fused forward for `module`, if it computes SwiGLU or GeGLU."""
    names = {name for name in module._modules if name.endswith("_proj")}
    others = {name: child for name, child in module._modules.items() if name not in names}
    stateful = module._parameters or any(list(child.parameters()) for child in others.values() if child is not None)
    if names not in _PROJECTIONS or stateful or len(inspect.signature(module.forward).parameters) != 1:
        return None
    widths = {"gate_proj": (8, 64), "up_proj": (8, 64), "gate_up_proj": (8, 128), "down_proj": (64, 8)}
    probe = stand_in(
        module, _modules=copy.deepcopy(others) | {name: nn.Linear(*widths[name]) for name in sorted(names)}
    )
    probe.train()  # so that any dropout shows
    x = torch.randn(1, 3, 8) * torch.tensor([[1.0], [10.0], [1000.0]])  # large values reveal a clamp
    for activation in get_args(Activation):
        if agrees(lambda: probe.forward(x), _mlp(probe, x, activation, pointwise.gated_twin)):
            return functools.partial(_fused_mlp, activation)
    return None


def _fused_mlp(activation: Activation, module: Any, _stock: Forward, *args: Any, **kwargs: Any) -> Tensor:
    (x,) = *args, *kwargs.values()
    mlp = functools.partial(_mlp, module, activation=activation, gated=pointwise.gated)
    return mlp(x) if not torch.is_grad_enabled() or (tiles := mlp_tiles()) == 1 else tiled(mlp, x, tiles)


def is_fused_mlp(module: nn.Module) -> bool:
    return getattr(replacement_of(module), "func", None) is _fused_mlp


def _mlp(module: Any, x: Tensor, activation: Activation, gated: Callable[..., Tensor]) -> Tensor:
    if "gate_up_proj" in module._modules:
        return module.down_proj(gated(*module.gate_up_proj(x).chunk(2, -1), activation))
    return module.down_proj(gated(module.gate_proj(x), module.up_proj(x), activation))
