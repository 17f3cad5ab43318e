"""What longctx uses of transformers beyond its public interface."""

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.quantizers.quantizers_utils import should_convert_module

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
