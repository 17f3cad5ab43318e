"""Finding a model's token mixers, and refusing the batches that one which cannot be found would get wrong."""

import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from longctx._compat.transformers import is_stateful
from longctx.hf.batch.documents import Documents
from longctx.hf.mixers import temperature
from longctx.hf.mixers.attention import Attention
from longctx.hf.mixers.base import TokenMixer
from longctx.hf.mixers.indexed.costs import IndexedAttention
from longctx.hf.mixers.indexed.helpers import why_unknown
from longctx.hf.mixers.recurrent.costs import UNKNOWN, Recurrent
from longctx.hf.mixers.recurrent.replacing import CONVOLUTION, with_longctx_functions
from longctx.hf.model_info import LayerShape, ModelInfo
from longctx.hf.overrides import Forward

CACHE_NAMES = ("past_key_values", "cache", "cache_params", "state")

_INDEXED = "indexed_attention"
_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention", _INDEXED}
_LAYERS_WITHOUT_MIXER = {"mlp", "moe"}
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

    @cached_property
    def index_block_size(self) -> int | None:
        """The keys that an indexer selects at a time, or None without indexed attention."""
        return next((mixer.shape.index_block_size for mixer in self.all if isinstance(mixer, IndexedAttention)), None)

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

    by_layer, recurrent, mixing_layers, are_all_found = [], dict[nn.Module, Recurrent](), [], True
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
        by_layer.append((*own.values(), *([_attention(shape, layer)] if has_attention else [])))
    if not is_hybrid:
        pairs = zip(shapes, layers if is_aligned else [info.decoder] * len(shapes), strict=True)
        by_layer = [() if shape.kind in _LAYERS_WITHOUT_MIXER else (_attention(shape, at),) for shape, at in pairs]

    out_of_reach = None
    if convolutions.difference(*(module.modules() for module in recurrent)):
        out_of_reach = "convolution layers that take no cache"
    elif is_hybrid and not (recurrent and are_all_found):
        out_of_reach = "recurrent layers that take no cache"
    has_attention = any(isinstance(mixer, Attention) for mixers in by_layer for mixer in mixers)
    are_all_found &= out_of_reach is None
    return Mixers(tuple(by_layer), recurrent, has_attention, mixing_layers, are_all_found, out_of_reach)


def other_mixers_in_config(config: PreTrainedConfig) -> str | None:
    """Return a name for whatever a config shows to mix tokens, other than attention."""
    is_tuned = getattr(config, temperature.SWITCH, False)
    return _recurrent_layers_in_config(config) or (_TEMPERATURE if is_tuned else None)


def unknown_sparse_attention(info: ModelInfo) -> str | None:
    """Return a name for attention whose queries see neither a range of keys nor a selection that longctx can make."""
    kinds = {str(shape.kind) for shape in info.shapes}
    if any("compressed" in kind for kind in kinds):
        return "attention over compressed keys"
    indexers = dict.fromkeys(type(info.model.get_submodule(path)) for path in info.indexers())
    if reason := next(filter(None, map(why_unknown, indexers)), None):
        return reason
    others = {kind for kind in kinds if "sparse" in kind or (kind == _INDEXED and not indexers)}
    return f"sparse attention of another kind ({', '.join(sorted(others))})" if others else None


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
    children = [child for name, child in module.named_children() if name != "indexer"]
    inner = [found for child in children for found in _recurrent_modules(child)]
    takes_cache = not _parameters(module).isdisjoint({*CACHE_NAMES, "use_cache"})
    mixes = not inner or any(isinstance(child, nn.Conv1d) for child in children)  # as Qwen4's n-gram layer does
    return [module] if mixes and takes_cache and not any(map(_attends, module.modules())) else inner


def _attention(shape: LayerShape, layer: nn.Module) -> Attention:
    if shape.kind != _INDEXED:
        return Attention("attention", shape)
    modules = {path.rpartition(".")[2]: module for path, module in layer.named_modules()}
    is_gated = getattr(modules.get("q_proj"), "out_features", None) == 2 * shape.query_width
    return IndexedAttention("indexed attention", shape, "indexer" in modules, is_gated)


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
    return "state" in _parameters(layer)


def _attends(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _parameters(module: nn.Module) -> frozenset[str]:
    return _parameters_of(type(module).forward)


@functools.cache
def _parameters_of(forward: Forward) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
