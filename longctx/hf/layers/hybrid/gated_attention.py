"""The fused forward of attention with an output gate, as in Qwen3.5, whose `q_proj` gives each head a query and a gate.

The stock forward copies both out of that product, and applies the gate in two more passes. Here kernels read them
where they lie.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from longctx._compat.torch import buffer_slots, child_slots, parameter_slots, shallow_copy
from longctx.hf.layers import rope
from longctx.hf.layers.lora import project
from longctx.hf.layers.probing import agrees
from longctx.hf.mixers.attention_function import attend
from longctx.hf.model_info import LayerShape
from longctx.hf.overrides import Forward, copy_function, replacement_of
from longctx.memory.layer_plan import Activations
from longctx_kernels.layers import pointwise

_CHILDREN = {"q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"}
_USED = ("hidden_states", "position_embeddings", "attention_mask")
_CACHES = ("cache", "past_key_values")  # transformers has renamed it
_INTERFACE = "ALL_ATTENTION_FUNCTIONS"


def as_gated_attention(module: nn.Module) -> Forward | None:
    """Return the fused forward for `module`, if it computes such attention and nothing else."""
    if set(child_slots(module)) != _CHILDREN or parameter_slots(module) or buffer_slots(module):
        return None
    if getattr(module.q_proj, "out_features", None) != 2 * getattr(module.o_proj, "in_features", 0):
        return None
    stock = inspect.unwrap(type(module).forward)
    named = {p.name for p in inspect.signature(stock).parameters.values() if p.kind != p.VAR_KEYWORD}
    if (
        not isinstance(stock, FunctionType)
        or named - {"self", *_CACHES} != set(_USED)
        or not rope.with_fused_rope(module)
    ):
        return None
    calls = []

    def attention(_module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: object, **kwargs: object) -> Any:
        calls.append((args, kwargs))
        return (q * k.roll(1, 2) + v).transpose(1, 2), None

    def norm() -> Callable[[Tensor], Tensor]:
        weight = torch.randn(8)
        return lambda x: (x * weight).roll(1, -1)

    widths = {"q_proj": (8, 32), "k_proj": (8, 8), "v_proj": (8, 8), "o_proj": (16, 8)}
    children = {name: nn.Linear(*width) for name, width in widths.items()}
    probe = shallow_copy(module, children=children | {"q_norm": norm(), "k_norm": norm()})
    vars(probe).update(head_dim=8, training=True, attention_dropout=0.25, scaling=0.3)
    interface = SimpleNamespace(get_interface=lambda *_: attention)
    forward = copy_function(stock, stock.__globals__ | {_INTERFACE: interface}, stock.__closure__)
    x = torch.randn(1, 3, 8) * torch.tensor([[1.0], [10.0], [1000.0]])  # large values reveal a clamp
    arguments: dict[str, Any] = {"hidden_states": x, "position_embeddings": tuple(torch.randn(2, 1, 3, 4))}
    arguments |= {"attention_mask": object(), "another_keyword": object()}
    expected, _ = _gated_attention(attention, probe, **arguments)
    return _forward if agrees(lambda: forward(probe, **arguments)[0], expected) and calls[0] == calls[-1] else None


def activations(layer: nn.Module, shape: LayerShape) -> Activations:
    """Return the output gate's share: the gate and the gated output, and in the backward the gradient of q_proj's."""
    width = shape.query_width * any(replacement_of(module) is _forward for module in layer.modules())
    return Activations(rest=2 * width, in_attention=2 * width, around_mlp=2 * width)


def _forward(module: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    if args or any(kwargs.get(name) is not None for name in _CACHES) or not kwargs.keys() >= set(_USED):
        return rope.forward_with_our_rope(module, stock, *args, **kwargs)
    if kwargs["position_embeddings"][0].requires_grad:
        return stock(**kwargs)
    return _gated_attention(attend, module, **{name: value for name, value in kwargs.items() if name not in _CACHES})


def _gated_attention(
    attention: Forward, module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor],
    attention_mask: object, **kwargs: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    heads = functools.partial(torch.unflatten, dim=-1, sizes=(-1, module.head_dim))
    q_and_gate, k, v = project(hidden_states, module.q_proj, module.k_proj, module.v_proj)
    q, gate = q_and_gate.unflatten(-1, (-1, 2 * module.head_dim)).chunk(2, -1)
    q, k, v = (x.transpose(1, 2) for x in (module.q_norm(q), module.k_norm(heads(k)), heads(v)))
    q, k = pointwise.rope_both(q, k, *position_embeddings)
    dropout = module.attention_dropout if module.training else 0.0
    out, _ = attention(module, q, k, v, attention_mask, dropout=dropout, scaling=module.scaling, **kwargs)
    return module.o_proj(pointwise.gated(gate, out, "sigmoid").flatten(-2)), None
