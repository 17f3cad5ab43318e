"""DDP with torchao's 8-bit AdamW.

Large weights and their gradients stay in bfloat16. Stochastic rounding lets small terms add up in both.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from longctx._compat.torchao import codes_and_scales
from longctx.config import Recipe
from longctx.data.steps import Step
from longctx.models.lora import TrainableModel
from longctx.training.engines.base import ReadRows
from longctx.training.engines.ddp import DdpEngine
from longctx.training.objectives import Objective
from longctx.training.optimizer import MOMENTS
from longctx.training.plan.footprint import Footprint, ParameterCounts

_CHUNK = 2**25  # values that are widened to float32 at a time


class Ddp8BitEngine(DdpEngine):
    @classmethod
    def footprint(cls, recipe: Recipe, model: TrainableModel, counts: ParameterCounts, ranks: int) -> Footprint:
        # The optimizer widens both moments of one weight at a time to float32.
        largest = max((p.numel() for p in model.parameters() if p.requires_grad), default=0)
        return super().footprint(recipe, model, counts, ranks)._replace(in_step=8.0 * largest)

    def _wrap(self) -> nn.Module:
        # Not the default generator, whose numbers dropout must get again when a layer is recomputed.
        self._sum_noise = torch.Generator(self.distributed.device)
        for weight in self.model.parameters():
            if weight.requires_grad and weight.dtype == torch.bfloat16:
                sum_stochastically(weight, self._sum_noise)
        wrapped = super()._wrap()
        if isinstance(wrapped, nn.parallel.DistributedDataParallel) and self.distributed.world_size > 1:
            wrapped.register_comm_hook(None, _average_in_float32)
        return wrapped

    def train_step(self, step: Step, objective: Objective, learning_rate: float) -> dict[str, float]:
        self._rounding_seed = int(np.random.SeedSequence([self.recipe.seed, step.number]).generate_state(2)[1])
        self._sum_noise.manual_seed(self._rounding_seed + 1 + self.distributed.rank)
        return super().train_step(step, objective, learning_rate)

    def _step_optimizer(self) -> None:
        torch.manual_seed(self._rounding_seed)  # ranks that rounded differently would drift apart
        # torchao compiles its step, which on a CPU would need a C++ compiler.
        on_cpu = self.distributed.device.type == "cpu"
        with torch.compiler.set_stance("force_eager") if on_cpu else contextlib.nullcontext():
            self.optimizer.step()

    def local_state(self) -> Iterator[tuple[str, Tensor]]:
        return ((key, self._rows_of(tensor)) for key, tensor in self._full_state().items())

    def state_shapes(self) -> dict[str, list[int]]:
        return {key: list(tensor.shape) for key, tensor in self._full_state().items()}

    @torch.no_grad()
    def restore(self, read: ReadRows, update_counts: dict[str, int]) -> None:
        for key, tensor in self._full_state().items():
            read(key, 0, tensor)
        for name, parameter in self._trained.items():
            self.optimizer.state[parameter]["step"].fill_(update_counts[name])

    def _full_state(self) -> dict[str, Tensor]:
        """Return the tensors to save. Moments stay codes and scales, since quantizing them again would change them."""
        tensors = {}
        for name, parameter in self._trained.items():
            tensors[f"weight/{name}"] = parameter.detach()
            for part in MOMENTS:
                moment = self.optimizer.state[parameter][part]
                if quantized := codes_and_scales(moment):
                    tensors[f"{part}_codes/{name}"], tensors[f"{part}_scales/{name}"] = quantized
                else:
                    tensors[f"{part}/{name}"] = moment
        return {key: torch.atleast_1d(tensor) for key, tensor in tensors.items()}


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
