"""DDP with torchao's 8-bit AdamW. Large weights stay in 16 bits, and stochastic rounding adds small updates up."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longctx.data.steps import Step
from longctx.hf.loading import own_rows
from longctx.train.engines.base import Reader
from longctx.train.engines.ddp import Ddp
from longctx.train.optimizer import MOMENTS


class LowBit(Ddp):
    def take(self, step: Step, learning_rate: float) -> dict[str, float]:
        self._rounding_seed = int(np.random.SeedSequence([self.recipe.seed, step.number]).generate_state(2)[1])
        return super().take(step, learning_rate)

    def own_state(self) -> Iterator[tuple[str, Tensor]]:
        return ((key, own_rows(tensor, self.world.rank, self.world.size)) for key, tensor in self._state().items())

    def state_shapes(self) -> dict[str, list[int]]:
        return {key: list(tensor.shape) for key, tensor in self._state().items()}

    @torch.no_grad()
    def restore(self, read: Reader, updates: dict[str, int]) -> None:
        for key, tensor in self._state().items():
            read(key, 0, tensor)
        for name, parameter in self._trained.items():
            self.optimizer.state[parameter]["step"].fill_(updates[name])

    def _state(self) -> dict[str, Tensor]:
        """Moments are saved as their codes and scales, since quantising them again would change them."""
        tensors = {}
        for name, parameter in self._trained.items():
            tensors[f"weight/{name}"] = parameter.detach()
            for moment in MOMENTS:
                held = self.optimizer.state[parameter][moment]
                if hasattr(held, "codes"):
                    tensors |= {f"{moment}_codes/{name}": held.codes, f"{moment}_scales/{name}": held.scale}
                else:
                    tensors[f"{moment}/{name}"] = held
        return {key: torch.atleast_1d(tensor) for key, tensor in tensors.items()}

    def _update(self) -> float:
        gradients = [parameter.grad for parameter in self._trained.values() if parameter.grad is not None]
        norm = torch.stack(torch._foreach_norm(gradients, 2, dtype=torch.float32)).norm().item()
        if 0 < self.recipe.max_grad_norm < norm:
            torch._foreach_mul_(gradients, self.recipe.max_grad_norm / (norm + 1e-6))
        if np.isfinite(norm):
            torch.manual_seed(self._rounding_seed)  # ranks that rounded differently would drift apart
            # torchao compiles its step, which on a CPU would need a C++ compiler.
            on_cpu = self.world.device.type == "cpu"
            stance: Any = torch.compiler.set_stance("force_eager") if on_cpu else contextlib.nullcontext()
            with stance:
                self.optimizer.step()
        self.optimizer.zero_grad()
        return norm
