"""One process, or several that each hold the whole model."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor, nn

from longctx.hf.loading import load_model, load_weights, patch_for_training
from longctx.hf.quantised import dequantised
from longctx.train.engines.base import Engine


class Ddp(Engine):
    def whole_model(self) -> Any:
        if self.recipe.load_in_4bit:
            return super().whole_model()
        return self.model if self.world.is_main else None

    def _whole(self, parameter: nn.Parameter) -> Tensor:
        return dequantised(parameter)

    def _load(self) -> Any:
        if not self._trains:
            return patch_for_training(load_weights(self.recipe, self.config, self.world.device), self.recipe)
        return load_model(self.recipe, self.config, self.world.device)

    def _wrap(self) -> Any:
        return self.world.accelerator.prepare(self.model)

    def _micro_step(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if last else self.world.accelerator.no_sync(self._wrapped)

    def _update(self) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.max_grad_norm or math.inf)
        if norm.isfinite():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()
