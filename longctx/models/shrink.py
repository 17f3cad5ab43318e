"""A small copy of a model's config, with the same attention."""

import copy
from typing import Any

from transformers import PreTrainedConfig

from longctx.hf.model_info import DROPOUT_NAME

_AT_MOST = {
    "vocab_size": 512, "intermediate_size": 256, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
    "sliding_window": 100, "num_kv_shared_layers": 0, "num_blocks": 2, "attn_layer_period": 2, "attn_layer_offset": 1,
    "attention_chunk_size": 100, "floor_scale": 100, "ngram_vocab_size_base": 1000,
    # The check's longest document passes this. With less, the choices that bfloat16 flips would use up its tolerance.
    "indexer_budget": 512, "index_topk": 512,
}  # fmt: skip


def shrink_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a config with the same heads, head dim and RoPE, a layer of each type, and no dropout or router loss."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    own_sizes = _take_sizes_by_layer_type(text)
    for name, limit in _AT_MOST.items():
        if isinstance(value := getattr(text, name, None), int):
            setattr(text, name, min(value, limit))
    for name in dropouts(text):
        setattr(text, name, 0.0)
    # Otherwise the head dim follows from the hidden size, or the number of Mamba's heads does.
    if getattr(text, "head_dim", None) and hasattr(text, "num_attention_heads") and not hasattr(text, "mamba_expand"):
        text.hidden_size = min(text.hidden_size, 8 * text.num_attention_heads)
    _keep_each_type_of_layer(text)
    if own_sizes:
        text.per_layer_config = {index: own_sizes.get(kind, {}) for index, kind in enumerate(text.layer_types)}
    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
        setattr(text, name, None)
    if getattr(text, "ple_layer_ids", None):  # Qwen4's n-gram layers count from 1, and pad with EOS
        text.ple_layer_ids, text.eos_token_id = [1], 0
    if getattr(text, "output_router_logits", False):
        text.output_router_logits = False
    for tower in (getattr(config, name, None) for name in config.sub_configs):
        for name in ("num_hidden_layers", "depth") if tower not in (None, text) else ():
            if isinstance(vars(tower).get(name), int):
                setattr(tower, name, 1)
    return config


def dropouts(config: PreTrainedConfig) -> list[str]:
    """Return the names of the dropouts that a config turns on."""
    named = (name for name in vars(config) if DROPOUT_NAME.search(name))
    return [name for name in named if isinstance(value := vars(config)[name], float) and value]


def _keep_each_type_of_layer(text: PreTrainedConfig) -> None:
    if getattr(text, "attn_layer_indices", None):
        text.attn_layer_indices = [1]
    types = list(getattr(text, "layer_types", None) or ())
    kinds = list(dict.fromkeys(types))
    if isinstance(getattr(type(text), text.attribute_map.get("layer_types", "layer_types"), None), property):
        text.num_hidden_layers = max(max(map(types.index, kinds)) + 1, 2)  # the types follow from other keys
        return
    repeats = 2 if "hybrid" in kinds else 1  # Zamba ties the weights of such layers, and so needs two
    text.num_hidden_layers = max(repeats * len(kinds), 2)
    if kinds:
        text.layer_types = (kinds * 2)[: text.num_hidden_layers]
    if kinds and getattr(text, "no_rope_layers", None):  # one layer with RoPE and one without, if the model has both
        firsts = [text.no_rope_layers[types.index(kind)] for kind in kinds]
        text.no_rope_layers = firsts if len(kinds) > 1 else [*firsts, min(text.no_rope_layers)]
    if "shared" in (getattr(text, "indexer_types", None) or ()) and len(kinds) == 1:
        text.indexer_types = ["full", "shared"]


def _take_sizes_by_layer_type(text: PreTrainedConfig) -> dict[str, dict[str, Any]]:
    """Remove the sizes that single layers override, which a config keeps by index, and return them by layer type."""
    if not (getattr(text, "is_heterogeneous", False) and getattr(text, "layer_types", None)):
        return {}
    overrides = text.to_dict()["per_layer_config"]
    text.per_layer_config = None
    return {text.layer_types[int(index)]: sizes for index, sizes in overrides.items()}
