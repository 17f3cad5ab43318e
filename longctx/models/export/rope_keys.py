"""Writing a config whose RoPE every reader takes as it was trained: transformers 5, transformers 4 and vLLM."""

import copy
import json
from typing import Any

from transformers import PreTrainedConfig

from longctx.hf.layers.rope_tables import rope_parameter_sets
from longctx.models.rope import UNSCALED, context_length, copy_rope, scalable_rope, state_scaled_context
from longctx.models.spec import ModelSpec
from longctx_kernels.runtime import say_once

_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")


def rope_was_changed(spec: ModelSpec) -> bool:
    """Return whether the model trains with other RoPE settings than its base is published with."""
    published = copy.deepcopy((spec.base_config or spec.config).get_text_config())
    state_scaled_context(published)
    keys, trained = ("rope_parameters", "max_position_embeddings"), spec.config.get_text_config()
    return any(getattr(published, key, None) != getattr(trained, key, None) for key in keys)


def with_trained_rope(config: PreTrainedConfig, spec: ModelSpec, max_length: int) -> dict[str, Any]:
    """Return the contents of a config.json: `config`, with the RoPE settings and the context of `spec`."""
    config = copy.deepcopy(config)
    text, changed = config.get_text_config(), rope_was_changed(spec)
    copy_rope((spec.config if changed else spec.base_config or spec.config).get_text_config(), text)
    for parameters in scalable_rope(text)[:1]:
        # vLLM multiplies max_position_embeddings by a linear factor, except for Gemma 3, and not by YaRN's.
        if parameters.get("rope_type") == "linear" and changed and "gemma3" not in config.model_type:
            text.max_position_embeddings = round(text.max_position_embeddings / parameters["factor"])
            setattr(text, UNSCALED, text.max_position_embeddings)
        elif parameters.get("rope_type") == "yarn" and max_length > text.max_position_embeddings:
            text.max_position_embeddings = context_length(text)
    return _with_legacy_keys(config, json.loads(config.to_json_string()))


def _with_legacy_keys(config: PreTrainedConfig, saved: dict[str, Any]) -> dict[str, Any]:
    """Add `rope_theta` and `rope_scaling`. Without them, transformers 4 takes theta for 10,000 and says nothing."""
    text, extended = config.get_text_config(), copy.deepcopy(saved)
    if not rope_parameter_sets(text):
        return saved
    section = next((extended[name] for name in config.sub_configs if getattr(config, name, None) is text), extended)
    section |= _legacy_keys(text)
    if _as_read(config, extended) == _as_read(config, saved):
        return extended
    say_once(f"{text.model_type}'s RoPE does not fit in rope_theta and rope_scaling; only rope_parameters is saved")
    return saved


def _legacy_keys(text: PreTrainedConfig) -> dict[str, Any]:
    sets = rope_parameter_sets(text)
    parameters = sets.get("full_attention") or next(iter(sets.values()))
    keys = {name: parameters[name] for name in _TOP_LEVEL if name in parameters}
    scaling = {name: value for name, value in parameters.items() if name not in _TOP_LEVEL}
    kind = scaling["type"] = scaling["rope_type"]
    if kind == "longrope":
        keys[UNSCALED] = scaling[UNSCALED]
        if text.model_type == "phi3":  # its old config takes the type and the two lists, and nothing more
            del scaling[UNSCALED], scaling["rope_type"]
    if text.model_type == "gpt_neox":
        keys |= {"rotary_emb_base": keys["rope_theta"], "rotary_pct": keys["partial_rotary_factor"]}
    if "sliding_attention" in sets:
        keys["rope_local_base_freq"] = sets["sliding_attention"]["rope_theta"]
    return keys | {"rope_scaling": None if kind == "default" and len(scaling) == 2 else scaling}


def _as_read(config: PreTrainedConfig, saved: dict[str, Any]) -> dict[str | None, dict[str, Any]] | None:
    """Return the RoPE that the installed transformers reads from `saved`, where the old keys override the new."""
    try:
        sets = rope_parameter_sets(type(config).from_dict(copy.deepcopy(saved)).get_text_config())
    except Exception:  # each config class rejects keys in its own way
        return None
    return {kind: {name: value for name, value in one.items() if name != "type"} for kind, one in sets.items()}
