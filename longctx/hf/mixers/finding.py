"""Finding a model's token mixers, and refusing the batches that they would get wrong."""

from dataclasses import dataclass

import numpy as np
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from longctx._compat.transformers import is_stateful
from longctx.hf.batch.documents import Documents
from longctx.hf.mixers.attention import Attention
from longctx.hf.mixers.base import TokenMixer
from longctx.hf.model_info import LayerShape, ModelInfo
from longctx.memory.layer_plan import Activations

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}
_LAYERS_WITHOUT_MIXER = {"mlp", "moe"}
_SPARSE = ("chunked", "indexed", "sparse", "compressed")
_RECURRENT = "recurrent layers"


class UnknownMixer(TokenMixer):
    """A recurrence or a convolution, run by the model's own code. Each document needs a row of its own.

    Its memory is taken to be that of attention at the model's width, and its FLOPs are not counted.
    """

    stops_at_document_edges = skips_padding = can_be_sharded = False

    def flops(self, lengths: np.ndarray) -> float:
        return 0.0

    def kept_bytes(self, value_bytes: int) -> list[int]:
        return Attention(self.name, self.shape).kept_bytes(value_bytes)

    def activations(self) -> Activations:
        return Attention(self.name, self.shape).activations()


@dataclass(frozen=True)
class Mixers:
    """All of a model's token mixers, and the name of one that lacks each ability, or None if none does."""

    all: tuple[TokenMixer, ...]
    crossing_document_edges: str | None
    counting_padding: str | None
    unshardable: str | None


def find_mixers(info: ModelInfo) -> Mixers:
    mixers = [mixer_of(shape) for shape in info.shapes if shape.kind not in _LAYERS_WITHOUT_MIXER]
    if unknown := unknown_mixers_in_config(info.config) or _unknown_mixers_in_modules(info):
        mixers.insert(0, UnknownMixer(unknown, info.shapes[-1]))  # which may also lie within attention's layers
    return Mixers(
        tuple(mixers),
        crossing_document_edges=next((mixer.name for mixer in mixers if not mixer.stops_at_document_edges), None),
        counting_padding=next((mixer.name for mixer in mixers if not mixer.skips_padding), None),
        unshardable=next((mixer.name for mixer in mixers if not mixer.can_be_sharded), None),
    )


def mixer_of(shape: LayerShape) -> TokenMixer:
    """Return the mixer of one layer. A new kind of mixer is added here."""
    return Attention("attention", shape) if shape.kind in _ATTENTION_LAYERS else UnknownMixer(shape.kind, shape)


def unknown_mixers_in_config(config: PreTrainedConfig) -> str | None:
    """Return a name for whatever a config shows to mix tokens, other than attention."""
    for key in ("layer_types", "layers_block_type"):
        if others := set(getattr(config, key, None) or ()) - _ATTENTION_LAYERS - _LAYERS_WITHOUT_MIXER:
            return f"recurrent or convolution layers ({', '.join(sorted(map(str, others)))})"
    if getattr(config, "attn_temperature_tuning", False):
        return "an attention temperature that follows a token's place in its row"
    return _RECURRENT if is_stateful(MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)) else None


def sparse_attention_in_config(config: PreTrainedConfig) -> list[str]:
    """Return the types of layer whose queries see something other than a range of keys that ends at themselves."""
    return sorted({kind for kind in getattr(config, "layer_types", None) or () if any(s in str(kind) for s in _SPARSE)})


def refuse_packing(mixer_name: str | None, documents: Documents) -> None:
    """Raise if a row holds several documents, and the model has a mixer of that name, which would join them."""
    if mixer_name and documents.is_packed():
        raise NotImplementedError(
            f"this model has {mixer_name}, which would carry one packed document into the next; "
            "give each document its own row (packing: false)"
        )


def _unknown_mixers_in_modules(info: ModelInfo) -> str | None:
    if any(isinstance(module, nn.Conv1d) for module in info.decoder.modules()):
        return "convolution layers"
    return _RECURRENT if is_stateful(info.decoder) else None
