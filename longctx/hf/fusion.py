"""Fused norms, MLPs and RoPE, for whichever modules compute the same thing.

A module is recognised by running it on a few small CPU tensors, never by its name. Any other is left as it is.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, get_args

import torch
from torch import Tensor, nn

from longctx.hf.checkpointing import mlp_tiles
from longctx.hf.overrides import Forward, has_own_forward, override, replacement_of
from longctx.hf.tiling import tiled
from longctx_kernels.layers import pointwise
from longctx_kernels.layers.pointwise import Activation

_ROPE_FUNCTION = "apply_rotary_pos_emb"
_PROJECTIONS = ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"})


def fuse(decoder: nn.Module) -> None:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        for module in decoder.modules():
            if not has_own_forward(module) and (fused := _as_norm(module) or _as_mlp(module) or _with_rope(module)):
                override(module, fused)


def _as_norm(module: Any) -> Forward | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if list(module._parameters) != ["weight"] or module._modules or not isinstance(eps, float):
        return None
    # ZeRO-3 empties the parameter itself.
    shape: Any = () if module.weight is None else getattr(module.weight, "ds_shape", module.weight.shape)
    if len(shape) != 1 or shape[0] > 2**15 or not _takes_one_tensor(module):
        return None
    probe = _probe(module, _parameters={"weight": torch.randn(shape)})
    x = torch.randn(1, 2, shape[0]) * torch.tensor([[eps**0.5], [100.0]])
    for offset in (0.0, 1.0):
        if _agree(lambda: probe.forward(x), pointwise.rms_norm_twin(x, probe.weight, eps, offset)):
            return functools.partial(_fused_norm, eps, offset)
    return None


def _fused_norm(eps: float, offset: float, module: Any, stock: Forward, *args: Any, **kwargs: Any) -> Tensor:
    (x,) = *args, *kwargs.values()
    weight = module.weight
    # With mixed dtypes and no autocast, models differ in which one they return.
    if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):
        return stock(x)
    return pointwise.rms_norm(x, weight, eps, offset)


def _as_mlp(module: Any) -> Forward | None:
    names = {name for name in module._modules if name.endswith("_proj")}
    others = {name: child for name, child in module._modules.items() if name not in names}
    stateful = module._parameters or any(list(child.parameters()) for child in others.values() if child is not None)
    if names not in _PROJECTIONS or stateful or not _takes_one_tensor(module):
        return None
    widths = {"gate_proj": (8, 64), "up_proj": (8, 64), "gate_up_proj": (8, 128), "down_proj": (64, 8)}
    probe = _probe(module, _modules=copy.deepcopy(others) | {name: nn.Linear(*widths[name]) for name in sorted(names)})
    probe.train()  # so that any dropout shows
    x = torch.randn(1, 3, 8) * torch.tensor([[1.0], [10.0], [1000.0]])  # large values reveal a clamp
    for activation in get_args(Activation):
        if _agree(lambda: probe.forward(x), _mlp(probe, x, activation, pointwise.gated_twin)):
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


def _with_rope(module: nn.Module) -> Forward | None:
    return _forward_with_fused_rope if _rope_fused(type(module).forward) else None


def _forward_with_fused_rope(module: nn.Module, _stock: Forward, *args: Any, **kwargs: Any) -> Any:
    forward = _rope_fused(type(module).forward)
    assert forward is not None
    return forward(module, *args, **kwargs)


@functools.cache
def _rope_fused(forward: Any) -> Forward | None:
    """A copy of an attention forward, decorators and all, that finds our RoPE among its globals.

    Assigning to the real globals would change every model of the family, patched or not.
    """
    if not isinstance(forward, FunctionType):
        return None
    names, closure = forward.__globals__, forward.__closure__ or ()
    if inner := getattr(forward, "__wrapped__", None):
        if (fused := _rope_fused(inner)) is None:
            return None
        closure = tuple(CellType(fused) if cell == CellType(inner) else cell for cell in closure)
    elif _ROPE_FUNCTION in forward.__code__.co_names and _rotates_halves(names.get(_ROPE_FUNCTION), 16):
        stock = names[_ROPE_FUNCTION]
        names = names | {_ROPE_FUNCTION: functools.partial(_fused_rope, stock, _rotates_halves(stock, 8))}
    else:
        return None
    rebuilt = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, closure)
    rebuilt.__kwdefaults__ = forward.__kwdefaults__
    return rebuilt


def _rotates_halves(function: Any, width: int) -> bool:
    q, k = torch.randn(2, 3, 5, 16), torch.randn(2, 1, 5, 16)
    cos, sin = torch.randn(2, 2, 5, width)
    return _agree(lambda: torch.cat(function(q, k, cos, sin), 1), pointwise.rope_twin(torch.cat([q, k], 1), cos, sin))


def _fused_rope(stock: Forward, takes_part: bool, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4:
        return stock(*args, **kwargs)
    q, k, cos, sin = args
    fits = q.ndim == k.ndim == 4 and cos.shape[:-1] in ((1, q.shape[2]), (q.shape[0], q.shape[2]))
    fits = fits and k.shape[2:] == q.shape[2:] and (takes_part or cos.shape[-1] == q.shape[3])
    if not fits or cos.requires_grad or sin.requires_grad:
        return stock(*args)
    return pointwise.rope_both(q, k, cos, sin)


def _takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _probe(module: nn.Module, **replaced: Any) -> Any:
    probe = object.__new__(type(module))
    vars(probe).update(vars(module) | replaced)
    return probe


def _agree(run: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        got = run()
        return got.shape == expected.shape and bool(
            ((got - expected).norm(dim=-1) <= 2e-6 * expected.norm(dim=-1)).all()
        )
    except Exception:  # whatever cannot run on the probe is not what we are looking for
        return False
