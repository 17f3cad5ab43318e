"""What the engines have in common: the step, and getting the whole model back."""

import contextlib
import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from longctx.config import Recipe, UserError
from longctx.data.steps import Step
from longctx.hf.loading import make_trainable, skeleton
from longctx.train.optimizer import build_optimizer
from longctx.train.world import World


class Engine(ABC):
    """Every engine wraps the model over all ranks and averages their gradients, whether they share rows or not."""

    def __init__(self, recipe: Recipe, config: Any, world: World, steps: int) -> None:
        self.recipe, self.config, self.world = recipe, config, world
        self.dtype: torch.dtype = getattr(torch, str(recipe.dtype))
        self.model = self._load()
        self.optimizer, self._schedule = build_optimizer(self.model, recipe, steps)
        self._wrapped = self._wrap()

    def take(self, step: Step) -> dict[str, float]:
        """One optimizer step on the mean loss over all the step's targets."""
        world, sharing = self.world, self.recipe.sequence_parallel_size > 1
        batches = [send_to_device(batch.inputs, world.device, non_blocking=True) for batch in step.micro_batches]
        # A shard's loss already carries its weight.
        weights = [1 if sharing else batch.targets / step.targets * world.size for batch in step.micro_batches]
        batches = world.parallel.shard(batches) if sharing else batches
        losses = [self._accumulate(b, weight, b is batches[-1]) for b, weight in zip(batches, weights, strict=True)]
        loss = world.parallel.reduce_loss(torch.stack(losses).sum()).item()
        learning_rate = float(self._schedule.get_last_lr()[0])
        grad_norm = self._update()
        if not math.isfinite(loss + grad_norm):
            raise UserError(f"a step has loss {loss} and gradient norm {grad_norm}; lower learning_rate")
        self._schedule.step()
        return {"loss": loss, "grad_norm": grad_norm, "learning_rate": learning_rate}

    def whole_model(self) -> Any:
        """On the main rank, a model that holds every weight whole; None on the others. All ranks must call it."""
        weights = {}
        for name, parameter in self.model.named_parameters():
            whole = self._whole(parameter)
            if self.world.is_main:
                weights[name] = whole.to("cpu", copy=True)
        if not self.world.is_main:
            return None
        model = make_trainable(skeleton(self.recipe, self.config), self.recipe)
        for name, parameter in model.named_parameters():
            parameter.data = weights.pop(name)
        model.load_state_dict(dict(self.model.named_buffers()), strict=False)  # the persistent ones
        model.generation_config.update(**self.model.generation_config.to_diff_dict())
        return model

    def _accumulate(self, inputs: dict[str, Any], weight: float, last: bool) -> Tensor:
        with self._micro_step(last):
            try:
                # Autocast's cache would hold a 16-bit copy of every weight at once.
                mixed = self.dtype != torch.float32
                with torch.autocast(self.world.device.type, self.dtype, enabled=mixed, cache_enabled=False):
                    loss = self._wrapped(**inputs).loss * weight
                self._backward(loss)
            except torch.OutOfMemoryError:
                raise UserError(
                    f"the GPU ran out of memory on {inputs['input_ids'].numel()} tokens; set offload_activations, "
                    "lora_r, engine or sequence_parallel_size, or lower max_length or per_device_train_batch_size"
                ) from None
        return loss.detach()

    def _micro_step(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    def _wrap(self) -> Any:
        return self.model

    def _whole(self, parameter: nn.Parameter) -> Tensor:
        return parameter.detach()

    @abstractmethod
    def _load(self) -> Any:
        """The patched model."""

    @abstractmethod
    def _update(self) -> float:
        """Clip the gradient, step the optimizer, clear the gradient, and return its norm before clipping."""
