"""The sizes of a model's layers, which need not all be alike."""

from typing import Any


def layer_configs(config: Any) -> list[Any]:
    """Return a config for each layer where they differ, as Gemma 4's do, and otherwise one for all."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def attention_width(layer_config: Any) -> int:
    """Return the number of values that all query heads hold for a token."""
    heads = layer_config.num_attention_heads
    return heads * (getattr(layer_config, "head_dim", None) or layer_config.hidden_size // heads)


def experts_per_token(layer_config: Any) -> int:
    """Return how many experts a token goes to, or 0 in a dense model."""
    names = "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"
    counts = (getattr(layer_config, name, None) for name in names)
    return max((max(count) if isinstance(count, list) else count for count in counts if count), default=0)


def kv_heads(layer_config: Any) -> int:
    heads = getattr(layer_config, "num_key_value_heads", None) or getattr(layer_config, "num_attention_heads", None)
    if not heads:
        raise ValueError(f"sequence parallelism needs attention heads, and a {type(layer_config).__name__} names none")
    return heads
