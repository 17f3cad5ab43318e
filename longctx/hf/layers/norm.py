"""Fused RMSNorm, alone and with a residual connection that follows it."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from longctx._compat.torch import buffer_slots, child_slots, parameter_slots, shallow_copy
from longctx.hf.layers.probing import agrees
from longctx.hf.model_info import LayerShape
from longctx.hf.overrides import Forward, sole_replacement
from longctx.memory.layer_plan import Activations
from longctx_kernels.layers import pointwise


@dataclass(frozen=True)
class FusedNorm:
    """The forward of an RMSNorm that multiplies by `offset + weight`, or that has no weight."""

    eps: float
    offset: float = 0.0

    def __call__(self, module: nn.Module, stock: Forward, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = *args, *kwargs.values()
        if not returns_dtype_of(module, x):
            return stock(x)
        return pointwise.rms_norm(x, getattr(module, "weight", None), self.eps, self.offset)


def as_norm(module: Any) -> FusedNorm | None:
    """Return the fused forward for `module`, if it computes an RMSNorm."""
    eps = epsilon_of(module)
    if child_slots(module) or eps is None or len(inspect.signature(module.forward).parameters) != 1:
        return None
    sizes = torch.tensor([[eps**0.5], [100.0]])
    if not parameter_slots(module) and not buffer_slots(module) and not hasattr(module, "weight"):
        inputs = torch.randn(1, 2, 1536) * sizes, torch.randn(2, 3, 2, 20) * sizes  # its width is not known
        same = all(agrees(lambda x=x: module.forward(x), pointwise.rms_norm_twin(x, None, eps, 0.0)) for x in inputs)  # type: ignore[misc]
        return FusedNorm(eps) if same and module.forward(inputs[0].bfloat16()).dtype == torch.bfloat16 else None
    if list(parameter_slots(module)) != ["weight"] or (width := weight_width(module)) is None:
        return None
    probe, x = shallow_copy(module, parameters={"weight": torch.randn(width)}), torch.randn(1, 2, width) * sizes
    for offset in (0.0, 1.0):
        if agrees(lambda: probe.forward(x), pointwise.rms_norm_twin(x, probe.weight, eps, offset)):
            return FusedNorm(eps, offset)
    return None


def epsilon_of(module: nn.Module) -> float | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    return eps if isinstance(eps, float) else None


def weight_width(norm: Any) -> int | None:
    """Return the length of a norm's weight, if that is a vector which the kernels can hold."""
    shape: Any = () if norm.weight is None else getattr(norm.weight, "ds_shape", norm.weight.shape)  # ZeRO-3 empties it
    return shape[0] if len(shape) == 1 and shape[0] <= 2**15 else None


def activations(layer: nn.Module, shape: LayerShape) -> Activations:
    """Return the norms' share: beyond the usual two, which the residual stream covers, each saves its input."""
    names = [name for name, _ in layer.named_modules()]
    width = shape.hidden_size * max(sum(name.endswith("norm") and "." not in name for name in names) - 2, 0)
    width += (shape.query_width + shape.key_width) * any(name.endswith("q_norm") for name in names)
    width += shape.key_width * any(name.endswith(".v_norm") for name in names)
    return Activations(rest=width, in_attention=width, around_mlp=width)


def add_norm(residual: Tensor, norm: Any, x: Tensor, scalar: Tensor | None = None) -> Tensor:
    """Return `(residual + norm(x)) * scalar`, in one kernel unless a hook or a wrapper needs to see the norm run."""
    fused = sole_replacement(norm) if isinstance(norm, nn.Module) else None
    alike = (residual.dtype, residual.device) == (x.dtype, x.device) and (scalar is None or not scalar.requires_grad)
    if isinstance(fused, FusedNorm) and alike and returns_dtype_of(norm, x):
        return pointwise.rms_norm(x, getattr(norm, "weight", None), fused.eps, fused.offset, residual, scalar)
    total = residual + norm(x)
    return total if scalar is None else total.mul_(scalar)


def returns_dtype_of(norm: nn.Module, x: Tensor) -> bool:
    """Return whether the result may have x's dtype. With mixed dtypes and no autocast, models differ in that."""
    weight = getattr(norm, "weight", None)
    return weight is None or x.dtype == weight.dtype or torch.is_autocast_enabled(x.device.type)
