"""One process, or several that each hold the whole model."""

import contextlib
import math
from typing import Any

import torch

from longctx.models.loading import load_model, load_weights, patch_for_training
from longctx.training.engines.base import Engine


class Ddp(Engine):
    def _load(self) -> Any:
        if not self._trains:
            return patch_for_training(load_weights(self.recipe, self.spec, self.world.device), self.recipe, self.plan)
        return load_model(self.recipe, self.spec, self.world.device, self.plan)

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
