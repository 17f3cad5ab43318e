"""What longctx uses of transformers beyond its public interface."""

import contextlib
import copy
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.quantizers.quantizers_utils import should_convert_module

# Attributes that `patch` sets. transformers has setters for the first two, but no way to put back what was there.
ATTENTION_IMPLEMENTATION = "_attn_implementation_internal"  # of a config
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # of a decoder layer
LOSS_FUNCTION = "_loss_function"  # of a model, behind its `loss_function`
DISPATCHED_FORWARD = "_old_forward"  # of a module that `is_dispatched`: what the hook calls

_SEQUENTIAL_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"


@dataclass
class Conversion:
    """How `from_pretrained` makes some of a model's tensors from some of a checkpoint's, such as by fusing experts.

    Remove this when transformers can save a loaded model one tensor at a time, under the names that it was read from.
    """

    model: PreTrainedModel
    first_name: str  # of the model's tensors
    converter: WeightConverter | None  # None if one tensor is only renamed
    patterns: dict[str, str | None] = field(default_factory=dict)  # by the checkpoint's key

    @property
    def keys(self) -> list[str]:
        return list(self.patterns)

    def __call__(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the model's tensors by name, given the checkpoint's by key."""
        if self.converter is None:
            return {self.first_name: stored[self.keys[0]]}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.first_name, key, pattern, stored[key])
        converted = converter.convert(self.first_name, model=self.model, config=self.model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in converted.items()}


def find_conversions(model: PreTrainedModel, keys: Iterable[str]) -> list[Conversion]:
    """Return the conversions that load a checkpoint's `keys` into `model`. Keys that it has no use for are in none."""
    transforms, names = get_model_conversion_mapping(model), model.state_dict()
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    conversions: dict[str, Conversion] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name not in names and key in names:
            name, pattern = key, None
        if name in names:
            conversions.setdefault(name, Conversion(model, name, by_pattern.get(pattern))).patterns[key] = pattern
    return list(conversions.values())


def as_saved(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return some of a model's tensors under the keys, and in the layout, that `save_pretrained` would give them."""
    return revert_weight_conversion(model, tensors)


def is_skipped(path: str, patterns: list[str]) -> bool:
    """Return whether a quantization config's list of modules to leave alone covers the module at `path`."""
    return not should_convert_module(path, patterns)


@contextlib.contextmanager
def sequential_loading() -> Iterator[None]:
    """Make `from_pretrained` read one weight at a time. No argument stops its threads from reading ahead."""
    before = os.environ.get(_SEQUENTIAL_LOADING)
    os.environ[_SEQUENTIAL_LOADING] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_SEQUENTIAL_LOADING]
        else:
            os.environ[_SEQUENTIAL_LOADING] = before


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def uses_attention_interface(model: PreTrainedModel) -> bool:
    return model._can_set_attn_implementation()


def is_dispatched(module: nn.Module) -> bool:
    """Return whether a `device_map` has given a module accelerate's hook, which moves its inputs or its weights."""
    return "_hf_hook" in vars(module)


def kernel_function(value: object) -> FunctionType | None:
    """Return a modeling file's global as a function, if it is one.

    Where the `kernels` package is installed, those that a Hub kernel may replace are modules around the function.
    """
    if isinstance(value, nn.Module):
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value if isinstance(value, FunctionType) else None


def is_stateful(model: PreTrainedModel | type | None) -> bool:
    """Return whether a model, or its class, says that it has recurrent state.

    Only transformers 5.17 and its like do; later ones have `layer_types` for all. Remove this along with those.
    """
    return getattr(model, "_is_stateful", False)


def mark_uninitialized(model: nn.Module) -> None:
    """Make `initialize_weights` draw every module's weights again."""
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)


class MaskRule(NamedTuple):
    is_causal: bool = False
    window: int | None = None
    chunk: int | None = None


def read_mask_function(function: Callable[..., object]) -> MaskRule:
    """Return what a mask function lets a query see. Raise NotImplementedError for one that is not known.

    transformers builds it from closures, whose names and variables this reads. Remove this when the mask interface
    is handed a description of the mask.
    """
    known = getattr(function, "__module__", None) == masking_utils.__name__
    qualified = getattr(function, "__qualname__", repr(function))
    captured = inspect.getclosurevars(function).nonlocals if known else {}
    match qualified.split(".")[0] if known else None:
        case "causal_mask_function":
            return MaskRule(is_causal=True)
        case "sliding_window_overlay":
            return MaskRule(window=captured["sliding_window"])
        case "chunked_overlay":
            return MaskRule(chunk=captured["chunk_size"])
        case "bidirectional_mask_function" | "packed_sequence_mask_function":  # longctx finds the documents itself
            return MaskRule()
        case "remap_positions_for_packed_sequence":
            return read_mask_function(captured["mask_function"])
        case "and_masks":
            causal, windows, chunks = zip(*map(read_mask_function, captured["mask_functions"]), strict=True)
            if len(set(chunks) - {None}) + any(windows) <= 1:
                return MaskRule(any(causal), *(min(filter(None, sizes), default=None) for sizes in (windows, chunks)))
        case "or_masks":
            first, *additions = captured["mask_functions"]
            return MaskRule() if any(map(_has_image_blocks, additions)) else read_mask_function(first)
    raise NotImplementedError(f"longctx cannot apply the mask function {qualified}")


def _has_image_blocks(function: Callable[..., object]) -> bool:
    """Multimodal models always add the rule that an image sees all of itself. On text it selects nothing."""
    qualified = getattr(function, "__qualname__", repr(function))
    if not qualified.startswith("blockwise_overlay."):
        raise NotImplementedError(f"longctx cannot apply the mask function {qualified}")
    return bool((inspect.getclosurevars(function).nonlocals["block_sequence_ids"] >= 0).any())
