"""Putting trained weights in the place of a base's, one stored tensor at a time."""

import copy
import functools
import math
from collections.abc import Callable, Mapping

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from longctx._compat.transformers import Conversion
from longctx.config import Recipe
from longctx.hf.layers.token_rows import DELTAS
from longctx.hf.model_info import ModelInfo, is_adapter_weight
from longctx.models.building import stock_name
from longctx.models.export.rounding import rounded
from longctx.models.lora import TrainableModel
from longctx.models.spec import ModelSpec, torch_dtype
from longctx.models.vocabulary import trained_tokens
from longctx.models.weights.base import BaseWeights
from longctx.models.weights.four_bit import four_bit_names, published_codes, rounded_to_four_bits
from longctx.models.weights.stored import LazyTensor, Weights

# By stock name: the name that seeds a changed tensor's rounding, and what computes its values.
_Changes = dict[str, tuple[str, Callable[[], Tensor]]]


class Merge:
    """A base with trained weights in place of its own.

    Args:
        base: the weights that the run started from.
        model: the model that it trained, on the meta device.
        trained: its trained weights, by their names in `model`. Each is asked for once, in the model's order.
        recipe, spec: the run's.
    """

    def __init__(
        self, base: BaseWeights, model: TrainableModel, trained: Mapping[str, Tensor], recipe: Recipe, spec: ModelSpec
    ) -> None:
        self._base, self._model, self._trained, self._spec = base, model, trained, spec
        self._dtype = torch_dtype(recipe)
        self._first_names = {parameter: name for name, parameter in model.named_parameters()}
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        quantized = four_bit_names(base.model, recipe, spec)
        self._to_round = set(quantized) - published_codes(base, quantized, spec).keys()
        # A tied weight may be stored twice, and a fused one as many tensors.
        self._read_trained = functools.lru_cache(1)(trained.__getitem__)
        self._stored_form = functools.lru_cache(1)(self._convert_back)

        self._embedding_name, head_name = (f"{path}.weight" for path in base.info.vocabulary_paths())
        if base.info.is_tied and not ModelInfo.of(model).is_tied:
            base.store_apart(self._embedding_name)
            base.store_apart(head_name)
        for path in _adapted_shared_layers(model):  # only for an evaluation: see `why_unmergeable`
            base.store_apart(f"{path}.weight")
        self._changed = self._find_changes()

    def weights(self) -> Weights:
        """Return every tensor under the base's own key. Those that did not train are the base's, bit for bit."""
        places = {name: place for place, name in enumerate(self._first_names.values())}
        first_place = {stock_name(name): places[self._first_names[p]] for name, p in self._parameters.items()}
        weights: Weights = {}
        for name in sorted(self._base.conversions, key=lambda name: first_place.get(name, math.inf)):
            conversion = self._base.conversions[name]
            for key in conversion.keys if name in self._changed else ():
                values = functools.partial(self._stored_value, conversion.first_name, key)
                weights[key] = LazyTensor(self._base.weights[key].shape, self._stored_dtype(conversion), values)
            weights |= {key: self._base.weights[key] for key in conversion.keys if key not in weights}
        return weights | {key: tensor for key, tensor in self._base.weights.items() if key not in weights}

    def _find_changes(self) -> _Changes:
        changed: _Changes = {name: (name, functools.partial(self._frozen, name)) for name in self._to_round}
        for name, parameter in self._parameters.items():
            first = self._first_names[parameter]
            if name.endswith(DELTAS):
                path = stock_name(name.removesuffix(f".{DELTAS}"))
                changed[f"{path}.weight"] = stock_name(first), functools.partial(self._with_token_rows, path, first)
            elif first in self._trained and not is_adapter_weight(name):
                changed[stock_name(name)] = stock_name(first), functools.partial(self._in_full, first)
        for path, layer in self._model.named_modules():
            if isinstance(layer, LoraLayer):
                name = f"{stock_name(path)}.{getattr(layer, 'parameter_name', 'weight')}"
                changed[name] = name, functools.partial(self._with_lora, path, name)
        return changed

    def _frozen(self, name: str) -> Tensor:
        """Return the values that a frozen weight had in training."""
        weight = self._base.read(name).to(self._dtype)
        return rounded_to_four_bits(weight) if name in self._to_round else weight

    def _in_full(self, name: str) -> Tensor:
        return self._read_trained(name).reshape(self._parameters[name].shape)

    def _with_token_rows(self, path: str, name: str) -> Tensor:
        tokens = torch.tensor(trained_tokens(self._base.model, path, self._spec))
        return self._frozen(f"{path}.weight").float().index_add(0, tokens, self._trained[name].float())

    def _with_lora(self, path: str, name: str) -> Tensor:
        """Merge with PEFT's own code, in float64, so that the result does not depend on the order of a sum."""
        layer, attribute = copy.deepcopy(self._model.get_submodule(path)), name.rpartition(".")[2]
        for own_name, _ in list(layer.named_parameters()):
            if own_name.startswith("lora_"):
                _set_parameter(layer, own_name, self._trained[f"{path}.{own_name}"].double())
        _set_parameter(layer.get_base_layer(), attribute, self._frozen(name).double())
        with torch.no_grad():
            layer.merge()
        return getattr(layer.get_base_layer(), attribute).detach()

    def _stored_dtype(self, conversion: Conversion) -> torch.dtype:
        """Return `dtype`, or float32 for a tensor that a 16-bit base keeps so, such as a recurrence's decay."""
        own, usual = (
            self._base.weights[k].dtype for k in (conversion.keys[0], self._base.key_of(self._embedding_name))
        )
        return torch.float32 if own == torch.float32 != usual else self._dtype

    def _stored_value(self, first_name: str, key: str) -> Tensor:
        return self._stored_form(first_name)[key]

    def _convert_back(self, first_name: str) -> dict[str, Tensor]:
        """Return the stored tensors of one conversion, by key.

        Conversions only move values about. So converting each value's position shows where it has to go back to,
        which is right even where transformers' own reverse conversion would give another layout.
        """
        conversion = self._base.conversions[first_name]
        dtype = self._stored_dtype(conversion)

        def value(name: str) -> Tensor:
            seed, compute = self._changed[name]
            return rounded(compute(), dtype, seed)

        if conversion.converter is None:
            return {conversion.keys[0]: value(first_name)}
        shapes = {key: self._base.weights[key].shape for key in conversion.keys}
        sizes = [shape.numel() for shape in shapes.values()]

        def split(flat: Tensor) -> dict[str, Tensor]:
            return {key: part.view(shapes[key]) for key, part in zip(shapes, flat.split(sizes), strict=True)}

        values = torch.cat([self._base.weights[key][...].to("cpu", dtype).flatten() for key in shapes])
        positions = torch.arange(len(values), dtype=torch.int32 if len(values) < 2**31 else torch.int64)
        for name, places in conversion(split(positions)).items():
            if places.dtype != positions.dtype:
                raise NotImplementedError(f"longctx cannot export {name}, which transformers computes as it loads")
            if name in self._changed:
                values[places.flatten()] = value(name).flatten()
        return split(values)


def why_unmergeable(model: TrainableModel) -> str | None:
    """Return why no model of the base's layout can hold these adapters merged, or None if one can."""
    if shared := _adapted_shared_layers(model):
        return f"{shared[0]} shares its weight with another layer, so its LoRA cannot be merged into final/"
    return None


def _adapted_shared_layers(model: TrainableModel) -> list[str]:
    """Return the adapted layers that share a weight. Each learns a change of its own, and a base stores only one."""
    return [stock_name(path) for path in ModelInfo.of(model).shared_linears() if path.endswith(".base_layer")]


def _set_parameter(module: nn.Module, name: str, value: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    module.get_submodule(path).register_parameter(attribute, nn.Parameter(value, requires_grad=False))
