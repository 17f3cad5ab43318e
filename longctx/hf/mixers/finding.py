"""Finding a model's token mixers, and refusing the batches that one which cannot be found would get wrong."""

import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from longctx._compat.transformers import is_stateful
from longctx.hf.batch.documents import Documents
from longctx.hf.mixers.attention import Attention
from longctx.hf.mixers.base import TokenMixer
from longctx.hf.mixers.recurrent.costs import UNKNOWN, Recurrent
from longctx.hf.mixers.recurrent.replacing import CONVOLUTION, with_longctx_functions
from longctx.hf.model_info import LayerShape, ModelInfo

CACHE_NAMES = ("past_key_values", "cache", "cache_params", "state")

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}
_LAYERS_WITHOUT_MIXER = {"mlp", "moe"}
_SPARSE = ("chunked", "indexed", "sparse", "compressed")
_FOUND = "mixers"
_TEMPERATURE = "an attention temperature that follows a token's place in its row"


@dataclass(frozen=True)
class Mixers:
    """A model's token mixers."""

    by_layer: tuple[tuple[TokenMixer, ...], ...]  # for each of the config's layers
    recurrent: dict[nn.Module, Recurrent]
    has_attention: bool
    mixing_layers: list[nn.Module]  # each must show a mixer at work in every pass
    are_all_found: bool  # whether each of those is known to have one beforehand
    # Names whatever mixes tokens outside attention and the recurrent modules, so that rows cannot be packed or sharded.
    out_of_reach: str | None

    @property
    def all(self) -> list[TokenMixer]:
        return [mixer for mixers in self.by_layer for mixer in mixers]


def find_mixers(info: ModelInfo) -> Mixers:
    """Return a model's mixers. They are found once for each `ModelInfo`, since every step's plan reads them."""
    if _FOUND not in vars(info):
        vars(info)[_FOUND] = _find(info)
    return vars(info)[_FOUND]


def _find(info: ModelInfo) -> Mixers:
    modules, shapes = set(_text_modules(info.decoder)), info.shapes
    layers = [layer for layer in info.outer_layers if layer in modules]
    is_aligned = len(layers) == len(shapes)  # some models run a layer twice, or hold two in one
    convolutions = {module for module in modules if isinstance(module, nn.Conv1d)}
    is_hybrid = bool(convolutions or _recurrent_layers_in_config(info.config) or any(map(_takes_state, layers)))

    by_layer, recurrent, mixing_layers, are_all_found = [], {}, [], True
    for layer, shape in zip(layers, shapes if is_aligned else shapes[-1:] * len(layers), strict=True):
        found = _recurrent_modules(layer) if is_hybrid else []
        if found == [layer] and (shape.kind in _LAYERS_WITHOUT_MIXER or shape.experts_per_token):
            found = []  # run on each document, a whole layer would scramble its router's logits
        own = {module: _recurrent(module, shape) for module in found}
        attends = any(map(_attends, layer.modules()))
        recurrent |= own
        if own or attends or shape.kind not in _LAYERS_WITHOUT_MIXER:
            mixing_layers.append(layer)
            are_all_found &= bool(own or attends)
        has_attention = attends or (not own and shape.kind in _ATTENTION_LAYERS)
        by_layer.append((*own.values(), *([Attention("attention", shape)] if has_attention else [])))
    if not is_hybrid:
        by_layer = [() if s.kind in _LAYERS_WITHOUT_MIXER else (Attention("attention", s),) for s in shapes]

    out_of_reach = _TEMPERATURE if getattr(info.config, "attn_temperature_tuning", False) else None
    if convolutions.difference(*(module.modules() for module in recurrent)):
        out_of_reach = "convolution layers that take no cache"
    elif is_hybrid and not (recurrent and are_all_found):
        out_of_reach = "recurrent layers that take no cache"
    has_attention = any(isinstance(mixer, Attention) for mixers in by_layer for mixer in mixers)
    are_all_found &= out_of_reach is None
    return Mixers(tuple(by_layer), recurrent, has_attention, mixing_layers, are_all_found, out_of_reach)


def other_mixers_in_config(config: PreTrainedConfig) -> str | None:
    """Return a name for whatever a config shows to mix tokens, other than attention."""
    is_tuned = getattr(config, "attn_temperature_tuning", False)
    return _recurrent_layers_in_config(config) or (_TEMPERATURE if is_tuned else None)


def sparse_attention_in_config(config: PreTrainedConfig) -> list[str]:
    """Return the types of layer whose queries see something other than a range of keys that ends at themselves."""
    return sorted({kind for kind in getattr(config, "layer_types", None) or () if any(s in str(kind) for s in _SPARSE)})


def refuse_packing(mixer_name: str | None, documents: Documents, remedy: str = "") -> None:
    """Raise if a row holds several documents, and the model has a mixer of that name, which would join them."""
    if mixer_name and documents.is_packed():
        raise NotImplementedError(
            f"this model has {mixer_name}, which would carry one packed document into the next; "
            f"{remedy or 'give each document its own row (packing: false)'}"
        )


def _recurrent_layers_in_config(config: PreTrainedConfig) -> str | None:
    for key in ("layer_types", "layers_block_type"):
        if others := set(getattr(config, key, None) or ()) - _ATTENTION_LAYERS - _LAYERS_WITHOUT_MIXER:
            return f"recurrent or convolution layers ({', '.join(sorted(map(str, others)))})"
    return UNKNOWN if is_stateful(MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)) else None


def _text_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield a decoder's modules, without those of a tower for images or audio that it holds."""
    yield module
    for child in module.children():
        if not isinstance(child, PreTrainedModel) or hasattr(child.config, "vocab_size"):
            yield from _text_modules(child)


def _recurrent_modules(module: nn.Module) -> list[nn.Module]:
    """Return the innermost modules that take a cache and do not attend. To generate, every mixer needs a cache."""
    inner = [found for child in module.children() for found in _recurrent_modules(child)]
    takes_cache = not _parameters(type(module)).isdisjoint({*CACHE_NAMES, "use_cache"})
    return [module] if not inner and takes_cache and not any(map(_attends, module.modules())) else inner


def _recurrent(module: nn.Module, shape: LayerShape) -> Recurrent:
    """Return a module's mixer. It is unknown if it could mix tokens in some way besides the functions in it."""
    is_stock = type(module).__module__.startswith("transformers.models.")
    replaced = with_longctx_functions(type(module).forward) if is_stock else None
    kinds = set() if replaced is None else set(replaced.kinds)
    convolves = any(isinstance(child, nn.Conv1d) for child in module.modules())
    scans = kinds - {CONVOLUTION}
    if convolves != (CONVOLUTION in kinds) or len(scans) > 1 or not (scans or (kinds and shape.kind == "conv")):
        return Recurrent.of(UNKNOWN, shape, module)
    return Recurrent.of(next(iter(scans), CONVOLUTION), shape, module)


def _takes_state(layer: nn.Module) -> bool:
    return "state" in _parameters(type(layer))


def _attends(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


@functools.cache
def _parameters(module_class: type[nn.Module]) -> frozenset[str]:
    return frozenset(inspect.signature(module_class.forward).parameters)
