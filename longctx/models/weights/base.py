"""The plain weights that a run starts from."""

import functools
from collections.abc import Collection

import torch
from torch import Tensor
from transformers import PreTrainedModel

from longctx._compat.transformers import Conversion, as_saved, find_conversions
from longctx.config import Recipe
from longctx.errors import UserError
from longctx.hf.model_info import ModelInfo
from longctx.models.adapter import SavedAdapter
from longctx.models.building import meta_model
from longctx.models.spec import ModelSpec, torch_dtype
from longctx.models.weights.quantization import dequantized
from longctx.models.weights.stored import LazyTensor, Weights, resize_rows, stored_tensors


class BaseWeights:
    """A checkpoint's tensors, under its own keys in `weights`, and by the names that they have in the model.

    The two differ where transformers renames or fuses tensors as it loads them.
    """

    def __init__(self, weights: Weights, model: PreTrainedModel) -> None:
        self.weights, self.model, self.info = weights, model, ModelInfo.of(model)
        self.conversions: dict[str, Conversion] = {}
        self._shapes: dict[str, torch.Size] = {}  # by name, as the files have them
        for conversion in find_conversions(model, weights):
            shapes = {key: torch.empty(weights[key].shape, device="meta") for key in conversion.keys}
            converted = conversion(shapes)
            self.conversions |= dict.fromkeys(converted, conversion)
            self._shapes |= {name: tensor.shape for name, tensor in converted.items()}
        tensors = model.state_dict(keep_vars=True)
        stored_as = {id(tensors[name]): name for name in self.conversions if name in tensors}
        self._stored_twins = {name: stored_as.get(id(tensor)) for name, tensor in tensors.items()}

    def read(self, name: str) -> Tensor:
        """Return the model's tensor of that name, on the CPU."""
        name = self._stored_name(name)
        conversion = self.conversions[name]
        return conversion({key: self.weights[key][...].cpu() for key in conversion.keys})[name]

    def without(self, names: Collection[str]) -> Weights:
        """Return `weights`, with zeros that take no memory in place of the model's tensors of these names."""
        weights, replaced = dict(self.weights), {id(self.conversions[n]) for n in names if n in self.conversions}
        affected = [name for name, conversion in self.conversions.items() if id(conversion) in replaced]
        for key in {key for name in affected for key in self.conversions[name].keys}:
            del weights[key]
        for name in affected:  # transformers also loads a tensor that already has the model's name and layout
            shape, dtype = self._shapes[name], self.model.get_parameter(name).dtype
            if name in names:
                weights[name] = torch.zeros((), dtype=dtype).expand(shape)
            else:
                weights[name] = LazyTensor(shape, dtype, functools.partial(self.read, name))
        return weights

    def key_of(self, name: str) -> str:
        """Return the key of a tensor that is stored as the model holds it."""
        return self.conversions[self._stored_name(name)].keys[0]

    def store_apart(self, name: str) -> None:
        """Give a tensor that is stored only as its tied twin a key of its own."""
        if name not in self.conversions:
            twin = self.weights[self.key_of(name)]
            (key,) = as_saved(self.model, {name: torch.empty(twin.shape, device="meta")})
            self.weights[key], self.conversions[name] = twin, Conversion(self.model, name, None, {key: None})

    def _stored_name(self, name: str) -> str:
        if (stored := name if name in self.conversions else self._stored_twins.get(name)) is None:
            raise UserError(f"the base model's files lack {name}")
        return stored


def open_base(recipe: Recipe, spec: ModelSpec) -> BaseWeights:
    """Return the base's weights, dequantized and with the run's vocabulary. Each is read only when it is asked for."""
    model = meta_model(recipe, spec)
    weights = spec.weights or dequantized(stored_tensors(spec.base), spec.quantization, torch_dtype(recipe))
    base = BaseWeights(dict(weights), model)
    if spec.vocab_size != spec.base_vocab_size:
        _resize_vocabulary(base, spec.vocab_size, spec.base_vocab_size)
    for path, matrix in SavedAdapter(spec.adapter, model).matrices.items() if spec.adapter else ():
        base.weights[base.key_of(f"{path}.weight")] = _resized(matrix, spec.vocab_size)
    return base


def _resize_vocabulary(base: BaseWeights, size: int, former_size: int) -> None:
    shapes = {name: tensor.shape for name, tensor in base.model.state_dict().items()}
    used = {key for conversion in base.conversions.values() for key in conversion.keys}
    embedding = base.weights[base.key_of(f"{base.info.path_of(base.info.embedding)}.weight")].shape
    for key in base.weights.keys() - used:  # a multi-token prediction layer may have an embedding and a head
        if base.weights[key].shape == embedding:
            base.weights[key] = _resized(base.weights[key], size)
    for name, conversion in base.conversions.items():
        stored = base.weights[conversion.keys[0]]
        if conversion.converter is None and stored.shape and shapes[name][0] - stored.shape[0] == size - former_size:
            base.weights[conversion.keys[0]] = _resized(stored, shapes[name][0])


def _resized(matrix: Tensor | LazyTensor, rows: int) -> LazyTensor:
    return LazyTensor(
        torch.Size([rows, *matrix.shape[1:]]), matrix.dtype, functools.partial(_read_resized, matrix, rows)
    )


def _read_resized(matrix: Tensor | LazyTensor, rows: int) -> Tensor:
    return resize_rows(matrix[...].cpu(), rows)
