"""How many layers must offload what they keep, for a training step to fit on the GPU."""

import math
from typing import Any

import torch

from longctx.hf.shapes import attention_width, layer_configs
from longctx_kernels.layers.cross_entropy import MAX_CHUNK_LOGITS

USABLE_SHARE = 0.94  # the rest is left for fragmentation and for libraries' workspaces


def layers_to_offload(model: Any, config: Any, layers: int, tokens: int, device: torch.device) -> int:
    """The peak comes in the last layer's backward, while every other layer's share is still kept."""
    if device.type != "cuda":
        return 0
    embedding = model.get_input_embeddings().weight
    size = (torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else embedding.dtype).itemsize
    hidden, by_layer = config.hidden_size, layer_configs(config)
    heads, attention = max(layer.num_attention_heads for layer in by_layer), max(map(attention_width, by_layer))
    kept = tokens * (size * (hidden + attention) + 4 * heads)
    working = tokens * size * (max(map(_feed_forward_values, by_layer)) + 12 * max(hidden, attention))
    loss = 2 * MAX_CHUNK_LOGITS + (4 * config.vocab_size * hidden if embedding.requires_grad else 0)
    gradients = sum(_own_bytes(p) for p in model.parameters() if p.requires_grad and p.grad is None)
    room = _available_bytes(device) - max(working, loss) - gradients
    return min(max(math.ceil(layers - room / kept), 0), layers)


def _own_bytes(parameter: Any) -> int:
    """Under FSDP2, those of this rank's shard."""
    return getattr(parameter, "_local_tensor", parameter).nbytes


def _feed_forward_values(config: Any) -> int:
    """Values a token has alive in an MLP's backward: gate, up, and the gradients of both and of their product."""
    width = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    width = max(width) if isinstance(width, list) else width
    expert_width = getattr(config, "moe_intermediate_size", None) or width
    experts = getattr(config, "num_experts_per_tok", None) or 0
    return max(5 * width, experts * (7 * expert_width + 6 * config.hidden_size))


def _available_bytes(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    limit = min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    return limit * USABLE_SHARE - torch.cuda.memory_allocated(device)
