"""The fusion rule for experts: their forward, and what it keeps in memory."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from longctx._compat.experts import post_norm_of
from longctx._compat.torch import parameter_slots, shallow_copy
from longctx.hf.batch.context import BatchContext
from longctx.hf.implicit_state import current_batch, current_layer
from longctx.hf.layers.experts.activation import recognised_activation
from longctx.hf.layers.experts.interface import (
    activation_of,
    is_experts,
    layout_of,
    takes_sorted_rows,
    weight_names,
    weight_of,
)
from longctx.hf.layers.fp8 import require_fp8_linear
from longctx.hf.layers.probing import agrees
from longctx.hf.model_info import LayerShape
from longctx.hf.overrides import Forward, by_name, replacement_of
from longctx.memory.layer_plan import Activations
from longctx.memory.tiles import tiled
from longctx_kernels.experts import Activation, Adapter, Experts, PackedWeight, Projection, apply_experts
from longctx_kernels.runtime import launch_bound, say_once

# The adapters of each weight, by its name. Each is made on use, so that a tile's checkpoint keeps no copy of it.
Adapters = Mapping[str, Sequence[Callable[[], Adapter]]]

_OTHER_COPIES = 2  # of the hidden state, as measured: for the rows that pad tiles, LoRA's rows and the router's scores
_UNFUSED_COPIES = 5.3  # of an expert's inner values, in experts that are outside the interface


def as_experts(module: nn.Module) -> Forward | None:
    """Return the fused forward for `module`, if it is a layer's experts."""
    if not is_experts(module) or (takes_sorted_rows(module) and not _computes_as_it_looks(module)):
        return None
    if (activation := recognised_activation(module)) is None:
        say_once(f"the activation of {type(module).__name__} runs unfused: it is none that the kernels know")
    return functools.partial(_forward, activation)


def is_fused_experts(module: nn.Module) -> bool:
    return getattr(replacement_of(module), "func", None) is _forward


def activations(layer: nn.Module, shape: LayerShape) -> Activations:
    """Return the routed experts' share. Shared experts are dense MLPs."""
    experts: Any = next((m for m in layer.modules() if is_fused_experts(m) or is_experts(m)), None)
    if experts is None:
        has_others = any("experts" in path for path, _ in layer.named_modules())
        values = has_others * shape.experts_per_token * (_UNFUSED_COPIES * shape.expert_width + 3 * shape.hidden_size)
        return Activations(rest=0.6 * values, in_mlp=values)
    hidden, inner = shape.hidden_size, shape.expert_width
    down = parameter_slots(experts).get("down_proj")
    if down is not None and down.ndim == 3:  # neither quantized nor partitioned; some experts work on a narrower input
        hidden, inner = reversed(down.shape[1:]) if layout_of(experts).is_transposed else down.shape[1:]
    projected = 2 * inner if layout_of(experts).has_gate else inner
    # The peak comes in the activation's backward, or when the rows of the input's gradient wait to be summed.
    peak = max(2 * projected + inner, projected + hidden)
    others = _OTHER_COPIES * shape.hidden_size
    rest, in_mlp = (shape.experts_per_token * width + others for width in (projected + inner, peak))
    return Activations(rest=rest, in_mlp=in_mlp)


def _forward(
    activation: Activation | None,
    module: Any,
    stock: Forward,
    *args: Tensor,
    longctx_adapters: Adapters = MappingProxyType({}),
    **kwargs: Tensor,
) -> Tensor:
    (hidden_states, chosen, routing_weights), batch = _inputs(module, args, kwargs), current_batch()
    weights, layout = {name: weight_of(module, name) for name in weight_names(module)}, layout_of(module)
    is_packed = any(isinstance(weight, PackedWeight) for weight in weights.values())
    stock_can_run = not (longctx_adapters or is_packed or takes_sorted_rows(module))
    if stock_can_run and _is_decoding(batch, hidden_states):  # transformers' own code takes fewer launches
        return stock(*args, **kwargs)
    if unusual := [type(w).__name__ for w in weights.values() if type(w) not in (nn.Parameter, Tensor, PackedWeight)]:
        if not stock_can_run:
            raise NotImplementedError(f"longctx cannot run {type(module).__name__} here: its weights are {unusual[0]}s")
        say_once(f"experts whose weights are {unusual[0]}s run unfused")
        return stock(*args, **kwargs)
    # A tile's recompute runs outside this call, so all that engines and scopes provide is read now.
    biases = {name: getattr(module, f"{name}_bias") if layout.has_bias else None for name in weights}
    x = hidden_states.to(_compute_dtype(hidden_states, weights["down_proj"]))
    if fp8 := bool(batch and batch.fp8_linear) and not is_packed:
        require_fp8_linear(x.device, x.dtype)

    def on_tokens(*inputs: Tensor, needs_result: bool = True) -> Tensor:
        up, down = (
            Projection(weight, layout.is_transposed, biases[name], [make() for make in longctx_adapters.get(name, ())])
            for name, weight in weights.items()
        )
        experts = Experts(up, activation or activation_of(module), down, post_norm_of(module))
        return apply_experts(experts, *inputs, fp8=fp8, needs_result=needs_result)

    layer = current_layer() if torch.is_grad_enabled() else None
    if layer is None:
        return on_tokens(x, chosen, routing_weights).to(hidden_states.dtype)

    def in_layer(needs_result: bool) -> Tensor:
        if layer.mlp_tiles == 1:
            return on_tokens(x, chosen, routing_weights, needs_result=needs_result)
        function = functools.partial(on_tokens, needs_result=needs_result)
        # Each tile has its own recompute. The layer's runs them only for their result, or for dropout's random state.
        draws = activation is None or any(make().dropout for makers in longctx_adapters.values() for make in makers)
        return tiled(function if needs_result or draws else _not_computed, x, layer.mlp_tiles, chosen, routing_weights)

    return layer.results.run(in_layer).to(hidden_states.dtype)


def _not_computed(x: Tensor, *_: Tensor) -> Tensor:
    return x + torch.nan


def _inputs(module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """Return the hidden states, the chosen experts and their weights."""
    if kwargs:  # models name the last two differently
        named = by_name(module, args, kwargs)
        args = named.pop("hidden_states"), *sorted(named.values(), key=torch.is_floating_point)
    if len(args) > 1:
        return args
    rows = args[0].flatten(0, -2)  # sorted by expert
    chosen = torch.arange(module.num_experts, device=rows.device).repeat_interleave(len(rows) // module.num_experts)
    return rows, chosen[:, None], rows.new_ones(len(rows), 1)


def _computes_as_it_looks(module: Any) -> bool:
    """Return whether experts that take sorted rows, and so promise nothing by an interface, are gated MLPs."""
    hidden = module.hidden_size
    up, down = torch.randn(2, hidden, 8) / hidden**0.5, torch.randn(2, 4, hidden)
    probe = shallow_copy(module, parameters={"gate_up_proj": up, "down_proj": down})
    vars(probe).update(num_experts=2, training=True)
    x = torch.randn(2, 3, hidden) * torch.tensor([[1.0], [10.0], [1000.0]])  # large values reveal a clamp
    return agrees(lambda: probe.forward(x.flatten(0, 1)), lambda: (activation_of(probe)(x @ up) @ down).flatten(0, 1))


def _is_decoding(batch: BatchContext | None, x: Tensor) -> bool:
    return bool(x.is_cuda and launch_bound(x) and batch and batch.form and batch.form.has_cache)


def _compute_dtype(x: Tensor, weight: Tensor | PackedWeight) -> torch.dtype:
    dtype = x.dtype if isinstance(weight, PackedWeight) else weight.dtype
    autocasts = torch.is_autocast_enabled(x.device.type) and dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if autocasts else dtype
