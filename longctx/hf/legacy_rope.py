"""`rope_theta` and `rope_scaling` in a saved config. Readers from before transformers 5 know no other RoPE keys,
and without these they would take theta for 10,000 and say nothing."""

import copy
import json
from pathlib import Path
from typing import Any

from longctx.hf.rotary import rope_parameter_sets
from longctx_kernels.runtime import say_once

_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")
_UNSCALED = "original_max_position_embeddings"


def add_legacy_rope_keys(config: Any, file: Path) -> None:
    text = config.get_text_config()
    if not rope_parameter_sets(text):
        return
    saved = json.loads(file.read_text(encoding="utf-8"))
    section = next((saved[name] for name in config.sub_configs if getattr(config, name, None) is text), saved)
    before = _as_read(config, saved)
    section |= _legacy_keys(text)
    if _as_read(config, saved) == before:
        file.write_text(json.dumps(saved, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    else:
        say_once(f"{text.model_type}'s RoPE does not fit in rope_theta and rope_scaling; only rope_parameters is saved")


def _legacy_keys(text: Any) -> dict[str, Any]:
    sets = rope_parameter_sets(text)
    parameters = sets.get("full_attention") or next(iter(sets.values()))
    keys = {name: parameters[name] for name in _TOP_LEVEL if name in parameters}
    scaling = {name: value for name, value in parameters.items() if name not in _TOP_LEVEL}
    kind = scaling["type"] = scaling["rope_type"]
    if kind == "longrope":
        keys[_UNSCALED] = scaling[_UNSCALED]
        if text.model_type == "phi3":  # its old config takes the type and the two lists, and nothing more
            del scaling[_UNSCALED], scaling["rope_type"]
    if text.model_type == "gpt_neox":
        keys |= {"rotary_emb_base": keys["rope_theta"], "rotary_pct": keys["partial_rotary_factor"]}
    if "sliding_attention" in sets:
        keys["rope_local_base_freq"] = sets["sliding_attention"]["rope_theta"]
    return keys | {"rope_scaling": None if kind == "default" and len(scaling) == 2 else scaling}


def _as_read(config: Any, saved: dict[str, Any]) -> Any:
    """What the installed transformers makes of it: there, the old keys override `rope_parameters`."""
    try:
        sets = rope_parameter_sets(type(config).from_dict(copy.deepcopy(saved)).get_text_config())
    except Exception:  # each config class rejects keys in its own way
        return None
    return {kind: {name: value for name, value in one.items() if name != "type"} for kind, one in sets.items()}
