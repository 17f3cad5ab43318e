"""The sizes of a model's layers, which need not all be alike."""

from typing import Any


def layer_configs(config: Any) -> list[Any]:
    """One for each layer, or one for all. Where layers differ, as Gemma 4's do, the whole config refuses to answer."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def attention_width(layer_config: Any) -> int:
    """The values that all query heads hold for a token."""
    heads = layer_config.num_attention_heads
    return heads * (getattr(layer_config, "head_dim", None) or layer_config.hidden_size // heads)


def kv_heads(layer_config: Any) -> int:
    heads = getattr(layer_config, "num_key_value_heads", None) or getattr(layer_config, "num_attention_heads", None)
    if not heads:
        raise ValueError(f"sequence parallelism needs attention heads, and a {type(layer_config).__name__} names none")
    return heads
