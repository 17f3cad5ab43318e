"""The sizes of a model's activations, and how many must wait on the host just now."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import nn

from longctx.hf.layers.fusion import is_fused_mlp
from longctx.hf.model_info import attention_width, experts_per_token, kv_heads, layer_configs
from longctx.memory.capacity import GPU_SHARE, gpu_memory, own_host_room
from longctx.memory.layer_plan import Costs, LayerPlan, Shares
from longctx.memory.offload import unfilled_bytes
from longctx_kernels.layers.cross_entropy import chunk_rows

# Of the small Gemma 4s' embeddings for each layer: themselves, their gradient and one term of that.
PER_LAYER_INPUT_COPIES = 3


def activation_costs(decoder: Any, layers: list[nn.Module], tokens: int, size: int, head_trains: bool) -> Costs:
    """Return the bytes that `tokens` on one GPU take, in a dtype of `size` bytes."""
    config, value = decoder.config, tokens * size
    configs = layer_configs(config)
    if len(configs) == len(layers):
        sizes = [_layer_sizes(*pair, tokens, size) for pair in zip(configs, layers, strict=True)]
    else:  # all alike, or only some of the layers: each counts as the largest
        sizes = [_layer_sizes(own, layers[-1] if layers else nn.Module(), tokens, size) for own in configs]
    largest = {name: max(own[name] for own in sizes) for name in Shares._fields}
    shares = [Shares(**{name: own[name] / most for name, most in largest.items()}) for own in sizes]
    layer_input, lse = value * config.hidden_size, 4 * tokens * max(own.num_attention_heads for own in configs)
    logits = chunk_rows(tokens, config.vocab_size) * config.vocab_size * size
    return Costs(
        len(layers),
        input=layer_input,
        **largest,
        loss=3 * layer_input + logits + ((4 + size) * config.vocab_size * config.hidden_size if head_trains else 0),
        unfilled=unfilled_bytes([layer_input, int(largest["attention"]) - lse, lse]),
        shared=value * _shared_width(config, layers),
        shares=tuple(shares) if len(shares) == len(layers) else (),
    )


def _layer_sizes(config: Any, layer: nn.Module, tokens: int, size: int) -> dict[str, Any]:
    """Return one layer's bytes, under the names of `Shares`."""
    value, hidden, heads, queries = (
        tokens * size,
        config.hidden_size,
        config.num_attention_heads,
        attention_width(config),
    )
    keys, modules = queries * kv_heads(config) / heads, dict(layer.named_modules())
    unfused = not has_experts(config) and not any(map(is_fused_mlp, modules.values()))
    built = getattr(modules.get("mlp.down_proj"), "in_features", 0)  # some of Gemma 4's are twice the config's
    mlp = max(_mlp_width(config), built) * (2.2 if unfused else 1)
    # Beyond the usual two, each norm saves its input.
    norms = hidden * max(sum(name.endswith("norm") and "." not in name for name in modules) - 2, 0)
    norms += (queries + keys) * any(name.endswith("q_norm") for name in modules)
    norms += keys * any(name.endswith(".v_norm") for name in modules)
    return {
        "attention": value * queries + 4 * tokens * heads,
        "rest": value * (3 * hidden + norms + queries + 2 * keys + 3 * mlp),
        "in_attention": value * (3 * hidden + norms + 5 * queries + 4 * keys),
        "around_mlp": value * (4.5 * hidden + norms + queries + 2 * keys),
        "in_mlp": value * 5 * mlp,  # gate, up, and the gradients of both and of their product
    }


def _shared_width(config: Any, layers: list[nn.Module]) -> float:
    """Return the values for a token that Gemma 4's layers share: an input for each, and some layers' K and V."""
    width = PER_LAYER_INPUT_COPIES * len(layers) * (getattr(config, "hidden_size_per_layer_input", 0) or 0)
    for own, layer in zip(itertools.cycle(layer_configs(config)), layers):
        if getattr(getattr(layer, "self_attn", None), "store_full_length_kv", False):
            width += 2 * attention_width(own) * kv_heads(own) / own.num_attention_heads
    return width


def has_experts(config: Any) -> bool:
    return any(map(experts_per_token, layer_configs(config)))


def _mlp_width(config: Any) -> float:
    """Return the MLP's width. A mixture of experts counts as the dense MLP that needs as much memory."""
    widths = [getattr(config, name, None) for name in ("intermediate_size", "moe_intermediate_size")]
    width, expert_width = (max(width) if isinstance(width, list) else width for width in widths)
    width = width or 4 * config.hidden_size
    copies = 10 if hasattr(config, "swiglu_limit") else 5.3  # a clamped activation takes more steps
    return max(width, experts_per_token(config) * (copies * (expert_width or width) + 3 * config.hidden_size) / 5)


def offloading_as_needed(
    decoder: Any, plan: LayerPlan, layers: list[nn.Module], tokens: int, device: torch.device
) -> LayerPlan:
    """Return `plan`, with more offloaded if the GPU has too little free just now. Ranks may differ in this."""
    if device.type != "cuda":
        return plan
    embedding = decoder.get_input_embeddings().weight
    size = (torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else embedding.dtype).itemsize
    costs = activation_costs(decoder, layers, tokens, size, embedding.requires_grad).with_margin()
    gradients = sum(_own_bytes(p) for p in decoder.parameters() if p.requires_grad and p.grad is None)
    costs = dataclasses.replace(costs, layer_gradients=gradients / len(layers))
    room = GPU_SHARE * gpu_memory(device) - torch.cuda.memory_allocated(device)
    if costs.on_gpu(plan) <= room:
        return plan
    needed = costs.least_offloaded(costs.most_offloaded(plan, own_host_room()), room)
    return plan._replace(offloaded=max(plan.offloaded, needed.offloaded))


def _own_bytes(parameter: Any) -> int:
    """Return a parameter's bytes; under FSDP2, those of this rank's shard."""
    return getattr(parameter, "_local_tensor", parameter).nbytes
