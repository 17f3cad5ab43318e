"""The forward of Gemma's decoder layers, in which each norm after a block also adds the residual."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from longctx._compat.torch import buffer_slots, child_slots, parameter_slots, shallow_copy
from longctx.hf.layers.norm import add_norm
from longctx.hf.layers.probing import agrees
from longctx.hf.overrides import Forward, by_name, under_decorators
from longctx_kernels.runtime import launch_bound

_SANDWICH = {
    "input_layernorm", "self_attn", "post_attention_layernorm", "pre_feedforward_layernorm", "mlp",
    "post_feedforward_layernorm",
}  # fmt: skip
# Some of Gemma 4's layers also have experts beside the MLP, or a third block that reads an input of the layer's own.
_EXPERTS = {
    "router", "experts", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2",
}  # fmt: skip
_OWN_INPUT_BLOCK = {"per_layer_input_gate", "act_fn", "per_layer_projection", "post_per_layer_input_norm"}
_OWN_INPUT = "per_layer_input"


@dataclass(frozen=True)
class FusedSandwichLayer:
    """The forward of a decoder layer with a norm before and after both its attention and its MLP.

    Each norm after a block also adds the residual, and the last multiplies by the layer's scalar if it has one.
    """

    used: frozenset[str]  # the named arguments that go to attention, or to the layer's third block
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
        if not self.used <= arguments.keys():
            return undecorated(layer, *args, **kwargs)
        return self.run(layer, **{name: value for name, value in arguments.items() if name not in self.unused})

    @staticmethod
    def run(layer: Any, hidden_states: Tensor, per_layer_input: Tensor | None = None, **for_attention: Any) -> Tensor:
        attended, _ = layer.self_attn(hidden_states=layer.input_layernorm(hidden_states), **for_attention)
        hidden_states = add_norm(hidden_states, layer.post_attention_layernorm, attended)
        del attended
        transformed = layer.mlp(layer.pre_feedforward_layernorm(hidden_states))
        if "experts" in child_slots(layer):
            transformed, rows = layer.post_feedforward_layernorm_1(transformed), hidden_states.flatten(0, -2)
            _, weights, chosen = layer.router(rows)
            routed = layer.experts(layer.pre_feedforward_layernorm_2(rows), chosen, weights)
            transformed = add_norm(transformed, layer.post_feedforward_layernorm_2, routed.view_as(transformed))
            del routed
        scalar = next(iter(buffer_slots(layer).values()), None)
        if "per_layer_projection" not in child_slots(layer):
            return add_norm(hidden_states, layer.post_feedforward_layernorm, transformed, scalar)
        hidden_states = add_norm(hidden_states, layer.post_feedforward_layernorm, transformed)
        own = layer.per_layer_projection(layer.act_fn(layer.per_layer_input_gate(hidden_states)) * per_layer_input)
        return add_norm(hidden_states, layer.post_per_layer_input_norm, own, scalar)


def as_sandwich_layer(layer: nn.Module) -> FusedSandwichLayer | None:
    """Return the fused forward for `layer`, if it is such a layer and does nothing else."""
    children = set(child_slots(layer))
    if children ^ _SANDWICH not in (set(), _EXPERTS, _OWN_INPUT_BLOCK, _EXPERTS | _OWN_INPUT_BLOCK):
        return None
    if parameter_slots(layer) or len(buffer_slots(layer)) > 1:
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

    special: dict[str, Callable[..., object]] = {
        "self_attn": attention,
        "router": lambda rows: (None, rows.sin(), rows.cos()),
        "experts": lambda rows, chosen, weights: rows * chosen + weights,
    }
    blocks = {name: special.get(name) or block() for name in sorted(children)}
    scalars = dict.fromkeys(buffer_slots(layer), torch.tensor([0.3]))
    probe = shallow_copy(layer, children=blocks, buffers=scalars)
    vars(probe).update(gradient_checkpointing=False, training=True)  # so that any dropout shows
    x = torch.randn(1, 3, 8) * torch.tensor([[1.0], [100.0], [1e6]])  # large values reveal a clamp
    own = {_OWN_INPUT: torch.randn(x.shape)} if children >= _OWN_INPUT_BLOCK else {}
    expected, markers = (
        FusedSandwichLayer.run(probe, x, **own),
        {name: object() for name in [*named, "another_keyword"]},
    )
    for arguments in (dict.fromkeys(markers) | own, markers | own):
        if not agrees(lambda given=arguments: probe.forward(x.clone(), **given), expected):  # type: ignore[misc]
            return None
    if "another_keyword" not in received or _OWN_INPUT in received or not received.items() <= markers.items():
        return None
    used = frozenset(named) & {*received, *own}
    return FusedSandwichLayer(used, frozenset(named) - used)
