"""A tiny model of any causal LM family, set up so that whatever attention gets wrong shows in its output."""

import contextlib
import copy
import dataclasses
import itertools
import re

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedConfig, masking_utils
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from longctx.hf.model_info import ModelInfo
from tests.hf.models import VOCAB

WRAPPERS = sorted(MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES)
ALL_FAMILIES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS})
HAS_TOP_K_HELPERS = hasattr(masking_utils, "build_attention_mask_from_topk")
LAYERS = 4
MAX_PARAMETERS, MAX_HOLLOW_PARAMETERS = 5_000_000, 3_000_000_000

# The first pattern that matches a field's whole name gives its value, unless its default is None or 0.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCAB,
    r"hidden_size(_global)?|d_model|n_embd|emb_dim|embedding_(size|dim)": 32,
    r"adapter_(in_dim|out_dim|input_size)|word_embed_proj_dim|lru_width": 32,
    r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|depth|num_blocks": LAYERS,
    r"(swa_)?num_key_value_heads|num_kv_heads|kv_n_heads|linear_num_key_heads": 2,
    r"index(er)?_kv_heads": 1,
    r"index(er)?_n_heads": 24,  # with few, ReLU leaves many scores at 0, and the unpatched model breaks ties at will
    r"(.*_)?heads|n_head": 4,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"(.*_)?head_dim|d_head|dim_head|d_kv|kv_channels|mamba_d_head": 16,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_?ff|dim_ff|d_inner": 24,
    r".*_(rank|lowrank)|.*state_size|mamba_d_state|hidden_size_per_layer_input|router_hidden_size": 8,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts": 2,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    # Each of these is passed well within a document.
    r".*window(_size|_len)?|local_attention|.*chunk_size|block_size|floor_scale|log_scaling_n_floor|rel_extent": 6,
    r"index(er)?_(topk|budget)": 4,
    r"indexer_compress_ratio|index_kpool": 2,
    r".*(dropout|pdrop|layerdrop|jitter_noise).*": 0.0,
    r".*soft_?cap(ping)?": 1.5,
    r"max_position_embeddings|n_positions|max_seq_len": 256,
}
# What most defaults leave off.
SWITCHED_ON = {
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True,
    "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2,
    "attn_logit_softcapping": 1.5, "final_logit_softcapping": 1.5, "logits_scaling": 2.0, "logit_scale": 0.5,
    "num_key_value_heads": 2, "head_dim": 16, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2,
}  # fmt: skip
_INDEXER = {
    "indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}  # fmt: skip
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
_ROPE_OF_8, _ROPE_OF_16 = {"rope_parameters": _ROPE}, {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}}
_SHARED_KV = {"num_kv_shared_layers": 2}
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
# What the patterns cannot know. In a multimodal family it goes to the text config.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 50, "use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"sliding_attention": _ROPE, "full_attention": _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 1.0}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "initializer_range": 1.0},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "dots3_note": {"per_layer_config": {}, "head_dim": 24},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 24},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": _SHARED_KV,
    "gemma4_text": _SHARED_KV | _EXPERTS,
    "gemma4_unified_text": _SHARED_KV | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "git": {"use_cache": False},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "helium": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2, "kv_source_layers": [0, 1, 2, 1]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp": _INDEXER,
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 32},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "use_cache": False},  # its cache breaks the backward
    "xlnet": {"d_head": 8},
    "youtu": {"pad_token_id": None},  # whose row from_pretrained would zero, in the tied head too
    "zaya": {"num_experts_per_tok": 1},
    **dict.fromkeys(
        ["qwen2_vl", "qwen2_5_vl", "qwen2_5_omni_thinker", "glm4v", "glm46v", "glmga", "glm_ocr"], _ROPE_OF_8
    ),
    **dict.fromkeys(["paddleocr_vl", "cosmos3_edge"], _ROPE_OF_16),
    "chameleon": {"vocabulary_map": {"<image>": 96}, "vq_config": {"base_channels": 32, "channel_multiplier": [1]}},
    "cohere_compass": {"rope_parameters": {"sliding_attention": _ROPE, "full_attention": _ROPE}},
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "ernie4_5_vl_moe": {"rope_parameters": _ROPE, "moe_intermediate_size": [8, 8]},
    "glm4v_moe": {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}, "head_dim": 16},
    "hy_v4_vl": _ROPE_OF_8,
    "hunyuan_vl": {"rope_parameters": _ROPE | {"mrope_section": [2, 2, 2, 2]}},
}
# What a wrapper's own config lacks by default.
WRAPPER_SETTINGS = {
    **{family: {"vision_start_token_id": 96} for family in ("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker")},
    "emu3": {"vocabulary_map": {"<image>": 96, "<|extra_200|>": 95}},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
}


def tiny_family(family, **changes):
    """Raises whatever transformers does if the family cannot be built this way."""
    config_class, own = CONFIG_MAPPING[family], SETTINGS.get(family, {}) | changes
    outer = WRAPPER_SETTINGS.get(family, {})
    try:
        return _tiny_model(config_class(**copy.deepcopy(_tiny_settings(config_class(), own) | outer)))
    except Exception:
        if family not in WRAPPERS or "text_config" not in config_class.sub_configs:
            raise
    # A tower's sizes must agree in its own way. Text never runs it, so it keeps its shapes, and holds no values.
    config = config_class(**outer)
    config.text_config = type(config.text_config)(**copy.deepcopy(_tiny_settings(config.text_config, own)))
    return _tiny_model(config, hollow_towers=True)


def _tiny_model(config, hollow_towers=False):
    auto = AutoModelForMultimodalLM if config.model_type in WRAPPERS else AutoModelForCausalLM
    with torch.device("meta"):
        empty = auto.from_config(copy.deepcopy(config), attn_implementation="eager")
    size = sum(p.numel() for p in (ModelInfo.of(empty).text_parameters() if hollow_towers else empty.parameters()))
    if size > MAX_PARAMETERS or empty.num_parameters() > MAX_HOLLOW_PARAMETERS:
        raise MemoryError(f"{size:,} parameters")
    with torch.random.fork_rng(devices=[]), no_init_weights() if hollow_towers else contextlib.nullcontext():
        torch.manual_seed(1)
        model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(2)
        if hollow_towers:
            model.tie_weights()
            for parameter in set(model.parameters()) - ModelInfo.of(model).text_parameters():
                parameter.requires_grad_(False).data = torch.zeros(()).expand(parameter.shape)
            for parameter in ModelInfo.of(model).text_parameters():
                parameter.data = torch.ones(parameter.shape)
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            noise = torch.randn_like(parameter)
            parameter.data = 0.15 * noise if parameter.ndim > 1 else parameter.data + 0.2 * noise
    return model.train(config.model_type != "molmo2")  # which, unpatched, trains only on batches with token types


def _tiny_settings(default, own):
    names = [field.name for field in dataclasses.fields(default) if field.init]
    settings = {}
    for name in names:
        value = vars(default).get(name)
        if isinstance(value, PreTrainedConfig):
            inner = _tiny_settings(value, own if name == "text_config" else own.get(name, {}))
            settings[name] = type(value)(**inner)
        elif name in SWITCHED_ON:
            settings[name] = SWITCHED_ON[name]
        elif isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None):
            settings[name] = _each_kind(name, value, "sliding_window" in names)
        elif value and type(value) in (int, float) and (size := _size(name)) is not None:
            settings[name] = type(value)(size) if size == int(size) else size
    if "kv_lora_rank" in names:  # latent attention expands K and V to every head
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
        settings.pop("qk_head_dim", None)
    if "text_config" in names:
        return settings
    return settings | {k: v for k, v in own.items() if not isinstance(settings.get(k), PreTrainedConfig)}


def _size(name):
    return next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)


def _each_kind(name, by_layer, has_window):
    """A list with an entry for each layer, cut short so that its different entries stay."""
    kinds = list(dict.fromkeys(by_layer))
    if kinds == ["full_attention"] and has_window:
        kinds = ["sliding_attention", "full_attention"]
    if isinstance(kinds[0], int) and _size(name.removesuffix("_per_layer")):
        kinds = [_size(name.removesuffix("_per_layer"))]
    return list(itertools.islice(itertools.cycle(kinds), LAYERS))
