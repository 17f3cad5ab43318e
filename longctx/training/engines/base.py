"""What the engines have in common: the step, the state that a checkpoint holds, and its weights."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from longctx.config import Recipe
from longctx.data.steps import Step
from longctx.errors import UserError
from longctx.eval.scorer import Scores
from longctx.hf.model_info import ModelInfo
from longctx.memory.layer_plan import LayerPlan
from longctx.models.loading import local_rows
from longctx.models.spec import ModelSpec
from longctx.models.weights.stored import bit_sum
from longctx.training.optimizer import MOMENTS, build_optimizer, create_moments, whole_shape
from longctx.training.runtime.distributed import World

Reader = Callable[[str, int, Tensor], None]  # fills the tensor with a saved one's rows, from that row on


class Engine(ABC):
    """Every engine wraps the model over all ranks and averages their gradients, whether they share rows or not."""

    def __init__(
        self, recipe: Recipe, spec: ModelSpec, world: World, plan: LayerPlan | None = None, *, trains: bool = True
    ) -> None:
        self.recipe, self.spec, self.world, self._trains = recipe, spec, world, trains
        self.plan = plan
        self.dtype: torch.dtype = getattr(torch, str(recipe.dtype))
        self.data_place = world.parallel.data_rank, world.parallel.data_size
        self.model = self._wrapped = self._load()
        world.wait()  # wrapping may make a new group, whose time-out must not cover another rank's loading
        if trains:
            self.optimizer = build_optimizer(self.model, recipe)
            self._wrapped = self._wrap()
            world.wait()
        self._trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self._parts = ("weight",) if recipe.optim == "sgd" else ("weight", *MOMENTS)

    def take(self, step: Step, learning_rate: float) -> dict[str, float]:
        """Take one optimizer step on the mean loss over all the step's targets."""
        # Dropout then depends on nothing that a checkpoint would have to hold.
        seeds = np.random.SeedSequence([self.recipe.seed, step.number, self.world.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        for group in self.optimizer.param_groups:
            group["lr"] = group["lr"].fill_(learning_rate) if isinstance(group["lr"], Tensor) else learning_rate
        with self.world.timed():
            batches = self._weighted_batches(step)
            losses = [self._accumulate(inputs, weight, inputs is batches[-1][0]) for inputs, weight in batches]
            loss = self.world.parallel.reduce_loss(torch.stack(losses).sum()).item()
            grad_norm = self._update() if math.isfinite(loss) else math.nan
        if not math.isfinite(grad_norm):
            raise UserError(
                f"step {step.number} has loss {loss} and gradient norm {grad_norm}, and nothing of it is saved; "
                "lower learning_rate"
            )
        return {"loss": loss, "grad_norm": grad_norm, "learning_rate": learning_rate}

    @torch.no_grad()
    def score(self, step: Step) -> Scores:
        """Run the step's forward passes alone, without dropout."""
        losses, columns = [], []
        self.model.eval()
        with self.world.timed():
            for inputs, weight in self._weighted_batches(step):
                with _explaining_memory(inputs), self._autocast():
                    output = self._wrapped(**inputs, return_token_scores=True)
                scores, tokens = output.token_scores, inputs["input_ids"]
                losses.append(output.loss * weight)
                positions = inputs.get("position_ids", torch.arange(tokens.shape[1], device=tokens.device))
                columns.append((positions.expand_as(tokens).flatten()[scores.places] + 1, scores.losses, scores.missed))
            loss = self.world.parallel.reduce_loss(torch.stack(losses).sum()).item()
        self.model.train()
        return Scores(loss, *map(torch.cat, zip(*columns, strict=True)))

    def total(self, tensor: Tensor) -> Tensor:
        return self.world.total(tensor)

    def own_state(self) -> Iterator[tuple[str, Tensor]]:
        """Yield this rank's rows of the float32 weights that train, and of AdamW's moments. It is a collective."""
        for name, parameter in self._trained.items():
            for part in self._parts:
                yield f"{part}/{name}", self._own_rows(parameter, part)

    def state_shapes(self) -> dict[str, list[int]]:
        return {f"{part}/{name}": whole_shape(p) or [1] for name, p in self._trained.items() for part in self._parts}

    def updates(self, steps: int) -> dict[str, int]:
        """Return how often each weight has had a gradient, which AdamW's bias correction counts."""
        states = {name: self.optimizer.state.get(parameter, {}) for name, parameter in self._trained.items()}
        return {name: int(state.get("step", 0)) for name, state in states.items()}

    @functools.cached_property
    def frozen_checksums(self) -> tuple[int, int]:
        """The `bit_sum` of the frozen weights that text passes through, and of the rest. All ranks must ask for it."""
        text = ModelInfo.of(self.model).text_parameters()
        totals = torch.zeros(2, dtype=torch.int64, device=self.world.device)
        for parameter in self.model.parameters():
            if not parameter.requires_grad:
                totals[int(parameter not in text)] += bit_sum(self._own_rows(parameter, "weight")).to(totals.device)
        in_text, in_towers = self.world.total(totals).tolist()
        return in_text, in_towers

    @property
    def trained_names(self) -> list[str]:
        return list(self._trained)

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Give each trained weight its value in `weights`, which every rank holds whole."""
        for name, parameter in self._trained.items():
            rows = local_rows(weights[name], self.world.rank, self.world.size)
            self._restore(parameter, "weight", functools.partial(Tensor.copy_, other=rows))

    @torch.no_grad()
    def restore(self, read: Reader, updates: dict[str, int]) -> None:
        if len(self._parts) > 1:
            self._create_moments(updates)
        for name, parameter in self._trained.items():
            rows = (whole_shape(parameter) or [1])[0]
            first = self.world.rank * math.ceil(rows / self.world.size)
            for part in self._parts:
                self._restore(parameter, part, functools.partial(read, f"{part}/{name}", first))

    def check_finite(self) -> None:
        """Raise on every rank if a trained weight is not finite. Each rank looks only at what it holds."""
        extremes = [extreme for shard in self._master_shards() if shard.numel() for extreme in shard.detach().aminmax()]
        if self.world.on_any_rank([not all(extreme.isfinite() for extreme in extremes)])[0]:
            raise UserError("the last step left weights that are not finite, so nothing is saved; lower learning_rate")

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each trained weight whole and at its master precision, named as in a checkpoint but for `weight/`.

        All ranks must go through it to the end. The first gets a copy on its CPU, and the others an empty tensor.
        """
        for name, parameter in self._trained.items():
            yield name, self._on_main_rank(self._whole(parameter))

    def frozen_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each frozen weight and each persistent buffer, as `trained_weights` does the others."""
        for name, parameter in self.model.named_parameters():
            if name not in self._trained:
                yield name, self._on_main_rank(self._whole(parameter))
        for name, buffer in self.model.named_buffers():
            owner, _, own_name = name.rpartition(".")
            if own_name not in self.model.get_submodule(owner)._non_persistent_buffers_set:
                yield name, self._on_main_rank(buffer)

    def _on_main_rank(self, whole: Tensor) -> Tensor:
        return whole.detach().to("cpu", copy=True) if self.world.is_main else torch.empty(0, dtype=whole.dtype)

    def _master_shards(self) -> list[Tensor]:
        """Return this rank's part of the weights that the optimizer updates."""
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def _weighted_batches(self, step: Step) -> list[tuple[dict[str, Any], float]]:
        world = self.world
        batches = [send_to_device(batch.inputs, world.device, non_blocking=True) for batch in step.micro_batches]
        if self.recipe.sequence_parallel_size > 1:  # a shard's loss already carries its weight
            return [(shard, 1) for shard in world.parallel.shard(batches)]
        weights = [batch.targets / step.targets * world.size for batch in step.micro_batches]
        return list(zip(batches, weights, strict=True))

    def _accumulate(self, inputs: dict[str, Any], weight: float, last: bool) -> Tensor:
        with self._micro_step(last), _explaining_memory(inputs):
            with self._autocast():
                loss = self._wrapped(**inputs).loss * weight
            self._backward(loss)
        return loss.detach()

    def _autocast(self) -> torch.autocast:
        # Its cache would hold a 16-bit copy of every weight at once.
        mixed = self.dtype != torch.float32
        return torch.autocast(self.world.device.type, self.dtype, enabled=mixed, cache_enabled=False)

    def _micro_step(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    def _wrap(self) -> Any:
        return self.model

    def _held(self, parameter: nn.Parameter, part: str) -> Tensor:
        if part == "weight":
            return parameter.detach()
        state = self.optimizer.state.get(parameter)
        return state[part] if state else torch.zeros_like(parameter)

    def _own_rows(self, parameter: nn.Parameter, part: str) -> Tensor:
        return local_rows(self._held(parameter, part), self.world.rank, self.world.size)

    def _create_moments(self, updates: dict[str, int]) -> None:
        for name, parameter in self._trained.items():
            create_moments(self.optimizer, parameter, updates[name])

    def _restore(self, parameter: nn.Parameter, part: str, read_own_rows: Callable[[Tensor], object]) -> None:
        self._held(parameter, part).copy_(self._read_whole(parameter, read_own_rows))

    def _read_whole(self, parameter: nn.Parameter, read_own_rows: Callable[[Tensor], object]) -> Tensor:
        """Return a saved tensor whole. Each rank reads its own rows, and they pass the rest to each other."""
        whole = torch.zeros(whole_shape(parameter), device=self.world.device)
        read_own_rows(local_rows(whole, self.world.rank, self.world.size))
        return self.world.total(whole)

    def _whole(self, parameter: nn.Parameter) -> Tensor:
        return parameter.detach()

    @abstractmethod
    def _load(self) -> Any:
        """Load and return the patched model."""

    @abstractmethod
    def _update(self) -> float:
        """Clip the gradient, step the optimizer, clear the gradient, and return its norm before clipping."""


@contextlib.contextmanager
def _explaining_memory(inputs: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            f"the GPU ran out of memory on {inputs['input_ids'].numel()} tokens. Set gpu_memory_gib below the "
            "GPU's own, so that the plan saves more or says what would fit; or set kept_layers 0, offload_activations "
            "and mlp_tiles 8, or lower max_length or per_device_train_batch_size"
        ) from None
