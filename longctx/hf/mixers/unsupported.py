"""Finding what in a model lets one document reach another without passing through attention."""

from typing import Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from longctx.hf.batch.documents import Documents
from longctx.hf.batch.masks import real_tokens
from longctx.hf.overrides import Forward

_HARMLESS_LAYERS = {"attention", "full_attention", "sliding_attention", "mlp", "moe"}
_SPARSE = ("chunked", "indexed", "sparse", "compressed")
_RECURRENT = "recurrent layers"


def sparse_attention_in_config(config: Any) -> list[str]:
    """Return the types of layer whose queries see something other than a range of keys that ends at themselves."""
    return sorted({kind for kind in getattr(config, "layer_types", None) or () if any(s in str(kind) for s in _SPARSE)})


def token_mixers_in_config(config: Any) -> str | None:
    """Name the model's layers that mix tokens other than by attention, if its config shows any."""
    for key in ("layer_types", "layers_block_type"):
        if others := set(getattr(config, key, None) or ()) - _HARMLESS_LAYERS:
            return f"recurrent or convolution layers ({', '.join(sorted(map(str, others)))})"
    if getattr(config, "attn_temperature_tuning", False):
        return "an attention temperature that follows a token's place in its row"
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return _RECURRENT if getattr(model_class, "_is_stateful", False) else None


def token_mixers_in_model(decoder: Any) -> str | None:
    if any(isinstance(module, nn.Conv1d) for module in decoder.modules()):
        return token_mixers_in_config(decoder.config) or "convolution layers"
    return token_mixers_in_config(decoder.config) or (_RECURRENT if getattr(decoder, "_is_stateful", False) else None)


def refuse_packing(token_mixers: str | None, documents: Documents) -> None:
    if token_mixers and documents.is_packed():
        raise NotImplementedError(
            f"this model has {token_mixers}, which would carry one packed document into the next; "
            "give each document its own row (packing: false)"
        )


def refuse_packed_prompt_learning(_model: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """The forward of a PEFT model that puts virtual tokens before each row, and drops its position_ids."""
    if (position_ids := kwargs.get("position_ids")) is not None:
        real = real_tokens(kwargs.get("attention_mask"), position_ids)
        refuse_packing("virtual tokens at the start of a row", Documents.find(real, position_ids, None))
    return stock(*args, **kwargs)
