"""What the engines have in common: the optimizer step, the state that a checkpoint holds, and the weights to export."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from longctx._compat.foreach import scale_in_place, total_norm
from longctx._compat.torch import persistent_buffers
from longctx.config import Recipe
from longctx.data.steps import Step
from longctx.errors import UserError
from longctx.hf.model_info import ModelInfo
from longctx.memory.layer_plan import LayerPlan
from longctx.models.loading import local_rows
from longctx.models.lora import TrainableModel
from longctx.models.spec import ModelSpec, torch_dtype
from longctx.models.weights.four_bit import four_bit_codes
from longctx.models.weights.stored import bit_sum
from longctx.training.objectives import Objective, WeightedBatch
from longctx.training.optimizer import MOMENTS, build_optimizer, create_moments, full_shape
from longctx.training.plan.footprint import Footprint, ParameterCounts
from longctx.training.runtime.distributed import DistributedContext

ReadRows = Callable[[str, int, Tensor], None]  # fills a tensor with the rows of a saved one, from the given row on
FillLocalRows = Callable[[Tensor], object]  # fills a tensor with this rank's rows of a saved one


class Engine(ABC):
    """A model and its optimizer, spread over the ranks of a run. All ranks call each public method.

    Every engine wraps the model over all ranks and averages their gradients, whether they share rows or not.

    A trained parameter has up to three parts: its `weight` and AdamW's two moments. Each rank saves and restores its
    `local_rows` of every part, however the engine itself lays them out, so a checkpoint suits any engine.
    """

    def __init__(
        self,
        recipe: Recipe,
        spec: ModelSpec,
        distributed: DistributedContext,
        plan: LayerPlan | None = None,
        *,
        for_training: bool = True,
    ) -> None:
        self.recipe, self.spec, self.distributed = recipe, spec, distributed
        self._plan, self._for_training = plan, for_training
        self.dtype = torch_dtype(recipe)
        self.model = self._wrapped = self._load()
        distributed.barrier()  # wrapping may make a new group, whose timeout must not cover another rank's loading
        if for_training:
            self.optimizer = build_optimizer(self.model, recipe)
            self._wrapped = self._wrap()
            distributed.barrier()
        self._trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self._parts = ("weight",) if recipe.optim == "sgd" else ("weight", *MOMENTS)

    @classmethod
    @abstractmethod
    def footprint(cls, recipe: Recipe, model: TrainableModel, counts: ParameterCounts, ranks: int) -> Footprint:
        """Return the memory that this engine would need on each of `ranks` ranks. `model` is on the meta device."""

    @abstractmethod
    def _load(self) -> TrainableModel:
        """Load and return the patched model."""

    def _wrap(self) -> nn.Module:
        """Return the module whose forward pass runs the model on this engine."""
        return self.model

    # Steps

    def train_step(self, step: Step, objective: Objective, learning_rate: float) -> dict[str, float]:
        """Take one optimizer step on the objective's loss, and return its metrics."""
        # Dropout then depends on nothing that a checkpoint would have to hold.
        seeds = np.random.SeedSequence([self.recipe.seed, step.number, self.distributed.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        for group in self.optimizer.param_groups:
            group["lr"] = group["lr"].fill_(learning_rate) if isinstance(group["lr"], Tensor) else learning_rate
        with self.distributed.step_timeout():
            batches = objective.micro_batches(step)
            loss = objective.step_loss([self._accumulate(objective, batch, batch is batches[-1]) for batch in batches])
            grad_norm = self._update() if math.isfinite(loss) else math.nan
        if not math.isfinite(grad_norm):
            raise UserError(
                f"step {step.number} has loss {loss} and gradient norm {grad_norm}, and nothing of it is saved; "
                "lower learning_rate"
            )
        return {"loss": loss, "grad_norm": grad_norm, "learning_rate": learning_rate}

    def forward(self, input_ids: Tensor, **inputs: object) -> ModelOutput:
        """Run the model in the recipe's precision."""
        # Autocast's cache would hold a 16-bit copy of every weight at once.
        is_mixed, device = self.dtype != torch.float32, self.distributed.device.type
        with _explaining_oom(input_ids), torch.autocast(device, self.dtype, enabled=is_mixed, cache_enabled=False):
            return self._wrapped(input_ids=input_ids, **inputs)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run the forward passes within with neither dropout nor gradients."""
        self.model.eval()
        with torch.no_grad(), self.distributed.step_timeout():
            yield
        self.model.train()

    def _accumulate(self, objective: Objective, batch: WeightedBatch, is_last: bool) -> Tensor:
        """Add one micro-batch's gradient to the step's, and return its loss."""
        with self._micro_step(is_last), _explaining_oom(batch.inputs["input_ids"]):
            loss = objective.loss(self.forward, batch)
            self._backward(loss)
        return loss.detach()

    def _micro_step(self, is_last: bool) -> contextlib.AbstractContextManager[object]:
        """Return the context of one forward and backward pass. Gradients must be reduced by the end of the last."""
        return contextlib.nullcontext()

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    def _update(self) -> float:
        """Clip the gradient, step the optimizer, clear the gradient, and return its norm before clipping."""
        gradients = [self._local(p.grad) for p in self._trained.values() if p.grad is not None]
        norm = self._global_norm(total_norm(gradients)).cpu()
        scale = (self.recipe.max_grad_norm / (norm + 1e-6)).item()  # in float32, as `clip_grad_norm_` has it
        if self.recipe.max_grad_norm and scale < 1:
            scale_in_place(gradients, scale)
        if norm.isfinite():
            self._step_optimizer()
        self.optimizer.zero_grad()
        return norm.item()

    def _local(self, tensor: Tensor) -> Tensor:
        """Return what this rank holds of a weight, a gradient or a moment."""
        return tensor

    def _global_norm(self, local_norm: Tensor) -> Tensor:
        """Return the whole gradient's norm, given that of what this rank holds."""
        return local_norm

    def _step_optimizer(self) -> None:
        self.optimizer.step()

    # Checkpoints

    def local_state(self) -> Iterator[tuple[str, Tensor]]:
        """Yield this rank's rows of the float32 weights that train and of their moments, each keyed `PART/NAME`."""
        for name, parameter in self._trained.items():
            for part in self._parts:
                yield f"{part}/{name}", self._local_rows(parameter, part)

    def state_shapes(self) -> dict[str, list[int]]:
        """Return the full shape of each tensor in `local_state`."""
        return {f"{part}/{name}": full_shape(p) or [1] for name, p in self._trained.items() for part in self._parts}

    def update_counts(self, steps: int) -> dict[str, int]:
        """Return in how many of the `steps` each weight has had a gradient, which AdamW's bias correction counts."""
        states = {name: self.optimizer.state.get(parameter, {}) for name, parameter in self._trained.items()}
        return {name: int(state.get("step", 0)) for name, state in states.items()}

    @functools.cached_property
    def frozen_checksums(self) -> tuple[int, int]:
        """The `bit_sum` of the frozen weights that text passes through, and that of the rest, such as vision towers."""
        text = ModelInfo.of(self.model).text_parameters()
        totals = torch.zeros(2, dtype=torch.int64, device=self.distributed.device)
        codes = four_bit_codes(self.model)
        for parameter in self.model.parameters():
            if not parameter.requires_grad:
                rows = self._local_rows(parameter, "weight")
                total = bit_sum(rows.view(torch.uint8) if parameter in codes else rows)
                totals[int(parameter not in text)] += total.to(totals.device)
        in_text, in_towers = self.distributed.all_reduce(totals).tolist()
        return in_text, in_towers

    @torch.no_grad()
    def restore(self, read: ReadRows, update_counts: dict[str, int]) -> None:
        """Load the trained weights and the optimizer's state from a checkpoint."""
        if len(self._parts) > 1:
            self._create_moments(update_counts)
        for name, parameter in self._trained.items():
            rows = (full_shape(parameter) or [1])[0]
            first = self.distributed.rank * math.ceil(rows / self.distributed.world_size)
            for part in self._parts:
                self._restore_part(parameter, part, functools.partial(read, f"{part}/{name}", first))

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Give each trained weight its value in `weights`, which every rank holds in full."""
        for name, parameter in self._trained.items():
            rows = self._rows_of(weights[name])
            self._restore_part(parameter, "weight", functools.partial(Tensor.copy_, other=rows))

    def _part(self, parameter: nn.Parameter, part: str) -> Tensor:
        """Return a parameter's weight, or one of its moments, which are zero until it has been updated."""
        if part == "weight":
            return parameter.detach()
        state = self.optimizer.state.get(parameter)
        return state[part] if state else torch.zeros_like(parameter)

    def _local_rows(self, parameter: nn.Parameter, part: str) -> Tensor:
        return self._rows_of(self._part(parameter, part))

    def _rows_of(self, full: Tensor) -> Tensor:
        """Return a view of this rank's rows of a full tensor."""
        return local_rows(full, self.distributed.rank, self.distributed.world_size)

    def _create_moments(self, update_counts: dict[str, int]) -> None:
        for name, parameter in self._trained.items():
            create_moments(self.optimizer, parameter, update_counts[name])

    def _restore_part(self, parameter: nn.Parameter, part: str, fill: FillLocalRows) -> None:
        self._part(parameter, part).copy_(self._read_full(parameter, fill))

    def _read_full(self, parameter: nn.Parameter, fill: FillLocalRows) -> Tensor:
        """Return a saved tensor in full. Each rank reads only its rows, and gets the rest from the others."""
        full = torch.zeros(full_shape(parameter), device=self.distributed.device)
        fill(self._rows_of(full))
        return self.distributed.all_reduce(full)

    # Export

    @property
    def trained_names(self) -> list[str]:
        return list(self._trained)

    def check_finite(self) -> None:
        """Raise on every rank if a trained weight is not finite. Each rank looks only at what it holds."""
        extremes = [extreme for shard in self._master_shards() if shard.numel() for extreme in shard.detach().aminmax()]
        if self.distributed.on_any_rank([not all(extreme.isfinite() for extreme in extremes)])[0]:
            raise UserError("the last step left weights that are not finite, so nothing is saved; lower learning_rate")

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each trained weight by name, in full and at the precision in which the optimizer updates it.

        All ranks must go through it to the end. The main rank gets a copy on its CPU, and the others an empty tensor.
        """
        for name, parameter in self._trained.items():
            yield name, self._on_main_rank(self._full_weight(parameter))

    def frozen_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each frozen weight and each persistent buffer, as `trained_weights` does the others."""
        for name, parameter in self.model.named_parameters():
            if name not in self._trained:
                yield name, self._on_main_rank(self._full_weight(parameter))
        for name, buffer in persistent_buffers(self.model):
            yield name, self._on_main_rank(buffer)

    def _full_weight(self, parameter: nn.Parameter) -> Tensor:
        return parameter.detach()

    def _on_main_rank(self, full: Tensor) -> Tensor:
        return full.detach().to("cpu", copy=True) if self.distributed.is_main else torch.empty(0, dtype=full.dtype)

    def _master_shards(self) -> list[Tensor]:
        """Return this rank's part of the weights that the optimizer updates."""
        return [self._local(weight.detach()) for group in self.optimizer.param_groups for weight in group["params"]]


@contextlib.contextmanager
def _explaining_oom(input_ids: Tensor) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            f"the GPU ran out of memory on {input_ids.numel()} tokens. Set gpu_memory_gib below the "
            "GPU's own, so that the plan saves more or says what would fit; or set kept_layers 0, offload_activations "
            "and mlp_tiles 8, or lower max_length or per_device_train_batch_size"
        ) from None
