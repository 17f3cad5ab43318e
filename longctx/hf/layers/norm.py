"""Fused RMSNorm, alone and with the residual connection that follows it in Gemma's layers."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from longctx._compat.torch import buffer_slots, child_slots, parameter_slots, shallow_copy
from longctx.hf.layers.probing import agrees
from longctx.hf.model_info import LayerShape
from longctx.hf.overrides import Forward, by_name, sole_replacement, under_decorators
from longctx.memory.layer_plan import Activations
from longctx_kernels.layers import pointwise
from longctx_kernels.runtime import launch_bound

_POST_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")
_SANDWICH = {"input_layernorm", "self_attn", "pre_feedforward_layernorm", "mlp", *_POST_NORMS}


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
    shape = () if norm.weight is None else getattr(norm.weight, "ds_shape", norm.weight.shape)  # ZeRO-3 empties it
    return shape[0] if len(shape) == 1 and shape[0] <= 2**15 else None


def activations(layer: nn.Module, shape: LayerShape) -> Activations:
    """Return the norms' share: beyond the usual two, which the residual stream covers, each saves its input."""
    names = [name for name, _ in layer.named_modules()]
    width = shape.hidden_size * max(sum(name.endswith("norm") and "." not in name for name in names) - 2, 0)
    width += (shape.query_width + shape.key_width) * any(name.endswith("q_norm") for name in names)
    width += shape.key_width * any(name.endswith(".v_norm") for name in names)
    return Activations(rest=width, in_attention=width, around_mlp=width)


@dataclass(frozen=True)
class FusedSandwichLayer:
    """The forward of a decoder layer with a norm before and after both its attention and its MLP.

    Each norm after a block also adds the residual, and the last multiplies by the layer's scalar if it has one.
    """

    passed_on: frozenset[str]  # the named arguments that go to attention
    unused: frozenset[str]

    def __call__(self, layer: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Tensor:
        forward = under_decorators(type(layer).forward, self._in_place_of)
        return stock(*args, **kwargs) if forward is None else forward(layer, *args, **kwargs)

    def _in_place_of(self, undecorated: Forward) -> Forward:
        return functools.wraps(undecorated)(functools.partial(self._forward, undecorated))

    def _forward(self, undecorated: Forward, layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if not args or launch_bound(args[0]) or args[0].dtype == torch.float16:  # some layers clamp float16
            return undecorated(layer, *args, **kwargs)
        arguments = by_name(layer, args, kwargs)
        if not self.passed_on <= arguments.keys():
            return undecorated(layer, *args, **kwargs)
        return self.run(layer, **{name: value for name, value in arguments.items() if name not in self.unused})

    @staticmethod
    def run(layer: Any, hidden_states: Tensor, **for_attention: Any) -> Tensor:
        attended, _ = layer.self_attn(hidden_states=layer.input_layernorm(hidden_states), **for_attention)
        hidden_states = _add_norm(hidden_states, layer.post_attention_layernorm, attended, None)
        del attended
        transformed = layer.mlp(layer.pre_feedforward_layernorm(hidden_states))
        scalar = next(iter(buffer_slots(layer).values()), None)
        return _add_norm(hidden_states, layer.post_feedforward_layernorm, transformed, scalar)


def as_sandwich_layer(layer: nn.Module) -> FusedSandwichLayer | None:
    """Return the fused forward for `layer`, if it is such a layer and does nothing else."""
    if set(child_slots(layer)) != _SANDWICH or parameter_slots(layer) or len(buffer_slots(layer)) > 1:
        return None
    first, *named = (p.name for p in inspect.signature(layer.forward).parameters.values() if p.kind != p.VAR_KEYWORD)
    if first != "hidden_states" or any(
        buffer is None or buffer.shape != (1,) for buffer in buffer_slots(layer).values()
    ):
        return None
    received: dict[str, object] = {}

    def attention(hidden_states: Tensor, **arguments: object) -> tuple[Tensor, None]:
        received.update(arguments)
        return hidden_states.sin(), None

    def block() -> Callable[[Tensor], Tensor]:
        weight = torch.randn(8)
        return lambda x: (x * weight).roll(1, -1) + 1

    blocks = {name: block() for name in sorted(_SANDWICH)} | {"self_attn": attention}
    scalars = dict.fromkeys(buffer_slots(layer), torch.tensor([0.3]))
    probe = shallow_copy(layer, children=blocks, buffers=scalars)
    vars(probe).update(gradient_checkpointing=False, training=True)  # so that any dropout shows
    x = torch.randn(1, 3, 8) * torch.tensor([[1.0], [100.0], [1e6]])  # large values reveal a clamp
    expected, markers = FusedSandwichLayer.run(probe, x), {name: object() for name in [*named, "another_keyword"]}
    for arguments in (dict.fromkeys(markers), markers):
        if not agrees(lambda given=arguments: probe.forward(x.clone(), **given), expected):  # type: ignore[misc]
            return None
    if "another_keyword" not in received or not received.items() <= markers.items():
        return None
    return FusedSandwichLayer(frozenset(named) & frozenset(received), frozenset(named) - frozenset(received))


def _add_norm(residual: Tensor, norm: Any, x: Tensor, scalar: Tensor | None) -> Tensor:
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
