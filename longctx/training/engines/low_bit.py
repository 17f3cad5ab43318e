"""DDP with torchao's 8-bit AdamW.

Large weights and their gradients stay in bfloat16. Stochastic rounding lets small terms add up in both.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from longctx.data.steps import Step
from longctx.models.loading import local_rows
from longctx.training.engines.base import Reader
from longctx.training.engines.ddp import Ddp
from longctx.training.optimizer import MOMENTS

_CHUNK = 2**25  # values that are widened to float32 at a time


class LowBit(Ddp):
    def take(self, step: Step, learning_rate: float) -> dict[str, float]:
        self._rounding_seed = int(np.random.SeedSequence([self.recipe.seed, step.number]).generate_state(2)[1])
        self._sum_noise.manual_seed(self._rounding_seed + 1 + self.world.rank)
        return super().take(step, learning_rate)

    def own_state(self) -> Iterator[tuple[str, Tensor]]:
        return ((key, local_rows(tensor, self.world.rank, self.world.size)) for key, tensor in self._state().items())

    def state_shapes(self) -> dict[str, list[int]]:
        return {key: list(tensor.shape) for key, tensor in self._state().items()}

    @torch.no_grad()
    def restore(self, read: Reader, updates: dict[str, int]) -> None:
        for key, tensor in self._state().items():
            read(key, 0, tensor)
        for name, parameter in self._trained.items():
            self.optimizer.state[parameter]["step"].fill_(updates[name])

    def _wrap(self) -> Any:
        self._sum_noise = torch.Generator(self.world.device)  # dropout's own must repeat when a layer is recomputed
        for weight in self.model.parameters():
            if weight.requires_grad and weight.dtype == torch.bfloat16:
                sum_stochastically(weight, self._sum_noise)
        wrapped = super()._wrap()
        if self.world.size > 1:
            wrapped.register_comm_hook(None, _average_in_float32)
        return wrapped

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


def sum_stochastically(weight: nn.Parameter, generator: torch.Generator) -> None:
    """Make a bfloat16 weight accumulate its gradients without bias, in no more memory.

    Autograd rounds each partial sum to nearest, which drops any term below a 512th of it.
    """

    def add(gradient: Tensor) -> Tensor:
        if (total := weight.grad) is None:
            return gradient
        for part, term in zip(total.view(-1).split(_CHUNK), gradient.reshape(-1).split(_CHUNK), strict=True):
            exact = part.float().add_(term)
            # bfloat16 is the upper half of float32. Noise in the lower half carries as often as that half is large.
            bits = torch.randint(2**16, exact.shape, generator=generator, dtype=torch.int32, device=exact.device)
            rounded = bits.add_(exact.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32)
            part.copy_(exact.where(exact.isnan(), rounded))  # a carry would turn a NaN into zero
        weight.grad = None  # autograd now stores what it is given, and then runs DDP's hook
        return total

    weight.register_hook(add)


def _average_in_float32(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average a DDP bucket over the ranks with one rounding, where an all-reduce in bfloat16 has one for each rank."""
    for part in bucket.buffer().split(_CHUNK):
        wide = part.float()
        dist.all_reduce(wide)
        part.copy_(wide.div_(dist.get_world_size()))
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done
