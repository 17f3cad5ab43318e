"""Reading the tensors of a saved PEFT adapter, whoever trained it."""

import dataclasses
import re

import torch
from peft import set_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from longctx.errors import UserError, as_user_error
from longctx.hf.model_info import ModelInfo, is_adapter_weight
from longctx.models.building import PEFT_PREFIX, from_text_only_name
from longctx.models.lora import TrainableModel
from longctx.models.lora.targets import towers_pattern
from longctx.models.repository import ADAPTER_CONFIG, Repository
from longctx.models.spec import ModelSpec
from longctx.models.weights.stored import resize_rows

TOKEN_VALUES = "token_adapter.trainable_tokens_delta"  # despite PEFT's name, they replace the rows
_FROZEN_MATRIX = ("base_layer.weight", "original_module.weight", "token_adapter.base_layer.weight")


class SavedAdapter:
    """An adapter's tensors, sorted by what they do to its base.

    Attributes:
        matrices: the frozen embedding and head by path, which PEFT saves after a resize. They replace the base's.
        rows: by path, the tokens whose rows were trained, and those rows.
        vocab_size: the rows of a matrix that the adapter holds whole, if it holds one.
    """

    def __init__(self, repository: Repository, model: PreTrainedModel) -> None:
        self._repository = repository
        self._settings = repository.read_json(ADAPTER_CONFIG) or {}
        self._tensors = {from_text_only_name(key, model): tensor for key, tensor in self._read().items()}
        self._trained_matrices: list[str] = []
        self.matrices: dict[str, Tensor] = {}
        self.rows: dict[str, tuple[list[int], Tensor]] = {}
        self.vocab_size: int | None = None
        for path in ModelInfo.of(model).vocabulary_paths():
            self._sort_out(path, model)

    def fitted(self, spec: ModelSpec, model: PreTrainedModel) -> ModelSpec:
        """Return `spec` with LoRA kept out of the towers, if the adapter was made on a class that has none."""
        assert spec.lora is not None
        pattern = towers_pattern(model)
        if pattern is None or any(re.fullmatch(pattern, key.removeprefix(PEFT_PREFIX)) for key in self._tensors):
            return spec
        given = spec.lora.exclude_modules or ()
        others = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(given)]
        excluded = "|".join(dict.fromkeys([pattern, *others]))
        return dataclasses.replace(spec, lora=dataclasses.replace(spec.lora, exclude_modules=excluded))

    def parameters(self, model: TrainableModel, vocab_size: int) -> dict[str, Tensor]:
        """Return LoRA's weights, and those trained in full, by their names in `model`, a meta model that this fills."""
        for name, parameter in list(model.named_parameters()):
            if parameter.requires_grad or is_adapter_weight(name) or ".modules_to_save." in name:
                path, _, attribute = name.rpartition(".")
                unset = nn.Parameter(torch.full(parameter.shape, torch.nan), parameter.requires_grad)
                model.get_submodule(path).register_parameter(attribute, unset)
        grown = {key: resize_rows(self._tensors[key], vocab_size) for key in self._trained_matrices}
        with as_user_error(f"the adapter {self._repository.name} does not fit its base"):
            report = set_peft_model_state_dict(model, self._tensors | grown)
        filled = {name: p.detach() for name, p in model.named_parameters() if not p.is_meta}
        unset_names = [name for name, tensor in filled.items() if tensor.isnan().any()]
        for problem, names in (("has no place for", report.unexpected_keys), ("also needs", unset_names)):
            if names:
                raise UserError(
                    f"the adapter {self._repository.name} does not fit its base, which {problem} {names[0]}"
                )
        return filled

    def _read(self) -> dict[str, Tensor]:
        path = self._repository.file(SAFETENSORS_WEIGHTS_NAME) or self._repository.file(WEIGHTS_NAME)
        if path is None:
            raise UserError(f"the adapter {self._repository.name} has no {SAFETENSORS_WEIGHTS_NAME}")
        with as_user_error(f"cannot read {path}"):
            return load_state_dict(str(path), weights_only=True)

    def _sort_out(self, path: str, model: PreTrainedModel) -> None:
        prefix = f"{PEFT_PREFIX}{path}."
        in_full = any(path.endswith(from_text_only_name(n, model)) for n in self._settings.get("modules_to_save") or ())
        self._tensors.pop(f"{prefix}modules_to_save.weight", None)  # a second copy of `weight`
        for suffix in _FROZEN_MATRIX if in_full else (*_FROZEN_MATRIX, "weight"):
            if (matrix := self._tensors.pop(prefix + suffix, None)) is not None:
                self.matrices[path], self.vocab_size = matrix, len(matrix)
        if (matrix := self._tensors.get(f"{prefix}weight")) is not None:
            self._trained_matrices.append(f"{prefix}weight")
            self.vocab_size = len(matrix)
        if (values := self._tensors.pop(prefix + TOKEN_VALUES, None)) is not None:
            tokens = self._settings["trainable_token_indices"]
            if isinstance(tokens, dict):
                tokens = next(ids for name, ids in tokens.items() if path.endswith(from_text_only_name(name, model)))
            self.rows[path] = tokens, values
