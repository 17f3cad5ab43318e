"""The sizes of a model's activations, and how many must wait on the host just now."""

import dataclasses
from typing import Any

import torch
from torch import nn

from longctx.hf.capacity import GPU_SHARE, gpu_memory, own_host_room
from longctx.hf.fusion import is_fused_mlp
from longctx.hf.layer_plan import Costs, LayerPlan
from longctx.hf.offload import unfilled_bytes
from longctx.hf.shapes import attention_width, kv_heads, layer_configs
from longctx_kernels.layers.cross_entropy import chunk_rows


def activation_costs(decoder: Any, layers: list[nn.Module], tokens: int, size: int, head_trains: bool) -> Costs:
    """For `tokens` on one GPU, in a dtype of `size` bytes. Where layers differ, each counts as the largest."""
    config, value = decoder.config, tokens * size
    hidden, by_layer = config.hidden_size, layer_configs(config)
    heads, queries = max(layer.num_attention_heads for layer in by_layer), max(map(attention_width, by_layer))
    keys = max(attention_width(c) * kv_heads(c) / c.num_attention_heads for c in by_layer)
    modules = dict(layers[-1].named_modules()) if layers else {}
    unfused = not has_experts(config) and not any(map(is_fused_mlp, modules.values()))
    mlp = max(map(_mlp_width, by_layer)) * (2.2 if unfused else 1)
    # Beyond the usual two, each norm saves its input.
    norms = hidden * max(sum(name.endswith("norm") and "." not in name for name in modules) - 2, 0)
    norms += (queries + keys) * any(name.endswith("q_norm") for name in modules)
    logits = chunk_rows(tokens, config.vocab_size) * config.vocab_size * size
    layer_input, out, lse = value * hidden, value * queries, 4 * tokens * heads
    return Costs(
        len(layers),
        input=layer_input,
        attention=out + lse,
        rest=value * (3 * hidden + norms + queries + 2 * keys + 3 * mlp),
        in_attention=value * (3 * hidden + norms + 5 * queries + 4 * keys),
        around_mlp=value * (4.5 * hidden + norms + queries + 2 * keys),
        in_mlp=value * 5 * mlp,  # gate, up, and the gradients of both and of their product
        loss=value * 3 * hidden + logits + ((4 + size) * config.vocab_size * hidden if head_trains else 0),
        unfilled=unfilled_bytes([layer_input, out, lse]),
    )


def has_experts(config: Any) -> bool:
    return any(map(_experts_per_token, layer_configs(config)))


def _experts_per_token(config: Any) -> int:
    counts = (getattr(config, name, None) for name in ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"))
    return max((max(count) if isinstance(count, list) else count for count in counts if count), default=0)


def _mlp_width(config: Any) -> float:
    """A mixture of experts counts as the dense MLP that needs as much."""
    widths = [getattr(config, name, None) for name in ("intermediate_size", "moe_intermediate_size")]
    width, expert_width = (max(width) if isinstance(width, list) else width for width in widths)
    width = width or 4 * config.hidden_size
    copies = 10 if hasattr(config, "swiglu_limit") else 5.3  # a clamped activation takes more steps
    return max(width, _experts_per_token(config) * (copies * (expert_width or width) + 3 * config.hidden_size) / 5)


def offloading_as_needed(
    decoder: Any, plan: LayerPlan, layers: list[nn.Module], tokens: int, device: torch.device
) -> LayerPlan:
    """`plan`, with more offloaded if the GPU has too little free just now. Other ranks need not do the same."""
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
    """Under FSDP2, those of this rank's shard."""
    return getattr(parameter, "_local_tensor", parameter).nbytes
