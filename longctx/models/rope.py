"""Applying a recipe's RoPE settings to a config. A model reads them only while it is being built."""

import copy
from typing import Any

from transformers import PreTrainedConfig

from longctx.config import Recipe
from longctx.errors import UserError
from longctx.hf.layers.rope_tables import rope_parameter_sets
from longctx.hf.model_info import layer_shapes
from longctx_kernels.runtime import say_once

_NOT_ABOUT_SCALING = {"rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}
UNSCALED = "original_max_position_embeddings"
_LLAMA3_BAND = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}  # as in Llama 3.1


def extend_context(config: PreTrainedConfig, recipe: Recipe, *, may_exceed: bool = False) -> None:
    """Edit a text config in place, and check that its context then covers `max_length`."""
    chosen = scalable_rope(config)
    context = _context(config, chosen)
    if recipe.rope_type is None and recipe.rope_factor is None and recipe.rope_theta is None:
        if context is not None and recipe.max_length > context:
            beyond = f"max_length {recipe.max_length} is beyond the model's context of {context} tokens"
            if not chosen:
                raise UserError(f"{beyond}; lower max_length")
            if not may_exceed:
                scaling = f"rope_type yarn and rope_factor {recipe.max_length / context:.4g}"
                raise UserError(f"{beyond}; set {scaling}, or rope_theta, or lower max_length")
            say_once(beyond)
        return
    if not chosen or context is None:
        raise UserError(f"rope_type, rope_factor and rope_theta need a model with RoPE; {config.model_type} has none")

    for parameters in chosen:
        if recipe.rope_theta is not None:
            parameters["rope_theta"] = recipe.rope_theta
        if recipe.rope_type is not None or recipe.rope_factor is not None:
            _scale(parameters, config, recipe)
    if recipe.rope_theta is not None and all(parameters["rope_type"] != "dynamic" for parameters in chosen):
        config.max_position_embeddings = max(config.max_position_embeddings, recipe.max_length)
    reach = _context(config, chosen)
    if reach is not None and recipe.max_length > reach:
        beyond = f"max_length {recipe.max_length} is beyond the {reach} tokens that these RoPE settings reach"
        if not may_exceed:
            raise UserError(f"{beyond}; raise rope_factor under a rope_type that scales, or lower max_length")
        say_once(beyond)
    if all(parameters["rope_type"] != "dynamic" for parameters in chosen):  # dynamic RoPE scales from this length
        config.max_position_embeddings = reach


def scalable_rope(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """Return the RoPE settings that a longer context changes. A sliding layer sees the same distances at any length."""
    sets = rope_parameter_sets(config)
    return [parameters for kind, parameters in sets.items() if kind != "sliding_attention"] or list(sets.values())


def context_length(config: PreTrainedConfig) -> int | None:
    """Return how many tokens a text config's RoPE reaches, or None if it states no limit."""
    return _context(config, scalable_rope(config))


def describe_rope(config: PreTrainedConfig) -> str | None:
    """Return a line that gives a text config's RoPE scaling, or None if the model has no RoPE."""
    if not (chosen := scalable_rope(config)) or (context := context_length(config)) is None:
        return None
    parameters, scaling = chosen[0], "unscaled"
    if (kind := parameters.get("rope_type", "default")) != "default":
        unscaled = _unscaled_context(config, parameters)
        factor = parameters.get("factor") or context / unscaled
        scaling = kind if factor == 1 else f"{kind}, factor {factor:.4g} from {unscaled:,} tokens"
    return f"RoPE: {scaling}, theta {parameters.get('rope_theta', 0):,.10g}; the context is {context:,} tokens"


def state_scaled_context(config: PreTrainedConfig) -> None:
    """Undo `export.rope_keys`' way to write linear scaling, so that `max_position_embeddings` is the whole context."""
    factors = [parameters["factor"] for parameters in scalable_rope(config) if parameters.get("rope_type") == "linear"]
    if factors and getattr(config, UNSCALED, None) == config.max_position_embeddings:
        config.max_position_embeddings = round(config.max_position_embeddings * factors[0])
        delattr(config, UNSCALED)


def copy_rope(source: PreTrainedConfig, target: PreTrainedConfig) -> None:
    """Give one text config the RoPE settings and the context of another."""
    for key in ("rope_parameters", "max_position_embeddings", UNSCALED):
        if key in vars(source):
            setattr(target, key, copy.deepcopy(getattr(source, key)))


def _scale(parameters: dict[str, Any], config: PreTrainedConfig, recipe: Recipe) -> None:
    former = parameters["rope_type"]
    kind = recipe.rope_type or former
    if kind == "default" and recipe.rope_factor is not None:
        raise UserError("rope_factor needs a rope_type: linear, dynamic, yarn, llama3 or longrope")
    unscaled = _unscaled_context(config, parameters)
    former_factor = parameters.get("factor") or config.max_position_embeddings / unscaled
    long_enough = kind == former and recipe.max_length <= (_context(config, [parameters]) or 0)
    if kind != former:
        if former != "default":
            say_once(f"rope_type {kind} replaces the {former} scaling that the model was trained with")
        for name in parameters.keys() - _NOT_ABOUT_SCALING:
            del parameters[name]
        parameters |= {"rope_type": kind, **(_LLAMA3_BAND if kind == "llama3" else {})}
        config.max_position_embeddings, former_factor = unscaled, 1.0
    factor = float(recipe.rope_factor or max(0 if long_enough else recipe.max_length / unscaled, former_factor))
    # Phi-3 keeps the unscaled context outside, where it takes precedence, and works the factor out from it.
    like_phi3 = hasattr(config, UNSCALED)
    if kind != "default" and not (kind == "longrope" and like_phi3 and "factor" not in parameters):
        parameters["factor"] = factor
    if kind in ("yarn", "llama3", "longrope"):
        parameters[UNSCALED] = unscaled
        if like_phi3:
            config.original_max_position_embeddings = unscaled
    if kind == "longrope":
        _set_longrope_factors(parameters, config, recipe, factor / former_factor)
    if kind in ("linear", "longrope"):  # so that the factor and the unscaled context can be found again
        config.max_position_embeddings = round(unscaled * factor)
    if kind == "llama3" and (factor != former_factor or not long_enough):
        config.max_position_embeddings = max(config.max_position_embeddings, round(unscaled * factor))


def _set_longrope_factors(parameters: dict[str, Any], config: PreTrainedConfig, recipe: Recipe, growth: float) -> None:
    """With no searched factors, the fastest frequency stays and the slowest stretches with the context."""
    head_dim = max(shape.head_dim for shape in layer_shapes(config))
    count = int(head_dim * parameters.get("partial_rotary_factor", 1.0)) // 2
    if recipe.rope_long_factor is not None and len(recipe.rope_long_factor) != count:
        raise UserError(f"rope_long_factor has {len(recipe.rope_long_factor)} numbers for {count} frequencies")
    former = parameters.get("long_factor", parameters.setdefault("short_factor", [1.0] * count))
    stretched = [factor * growth ** (place / (count - 1)) for place, factor in enumerate(former)]
    parameters["long_factor"] = recipe.rope_long_factor or stretched


def _unscaled_context(config: PreTrainedConfig, parameters: dict[str, Any]) -> int:
    if parameters["rope_type"] == "linear":
        return round(config.max_position_embeddings / parameters["factor"])
    return parameters.get(UNSCALED) or config.max_position_embeddings


def _context(config: PreTrainedConfig, chosen: list[dict[str, Any]]) -> int | None:
    if (stated := getattr(config, "max_position_embeddings", None)) is None:
        return None
    # Llama 3's factor says nothing of its reach: 3.1 has 8, 3.2 has 32, and both go 16 times as far.
    stretching = [p for p in chosen if p.get("factor") and p["rope_type"] != "llama3"]
    scaled = [round(_unscaled_context(config, p) * p["factor"]) for p in stretching]
    return max([stated, *scaled])
