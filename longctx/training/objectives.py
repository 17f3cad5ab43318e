"""What a run minimises. An objective owns its loss and its normaliser, and the engines know neither."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers.utils import ModelOutput

from longctx.data.steps import Step
from longctx.training.runtime.distributed import DistributedContext

Forward = Callable[..., ModelOutput]  # the model's forward pass, with the engine's wrapping and precision


@dataclass(frozen=True)
class WeightedBatch:
    """One forward pass of this rank."""

    inputs: Mapping[str, Tensor]  # the model's keyword arguments, on its device
    weight: float  # of its loss in the step's


class Objective(ABC):
    """The loss of an optimizer step, in parts that each take one backward pass.

    An engine sums the gradients of a rank's parts, and averages those sums over all ranks. An objective weights its
    parts so that the result is the gradient of the whole step's loss, however the step was divided.
    """

    def __init__(self, distributed: DistributedContext) -> None:
        self.distributed = distributed

    @abstractmethod
    def micro_batches(self, step: Step) -> list[WeightedBatch]:
        """Return this rank's parts of the step. All ranks call it, and get equally many."""

    @abstractmethod
    def loss(self, forward: Forward, batch: WeightedBatch) -> Tensor:
        """Return one part's weighted loss."""

    def step_loss(self, losses: list[Tensor]) -> float:
        """Return the whole step's loss, given the losses of this rank's parts. All ranks call it."""
        return self.distributed.parallel.reduce_loss(torch.stack(losses).sum()).item()

    def step_metrics(self) -> dict[str, float]:
        """Return what else the objective has measured in the step that has just ended. All ranks call it."""
        return {}


class SftObjective(Objective):
    """Supervised fine-tuning: the mean cross-entropy over all the targets of a step, on all ranks."""

    def micro_batches(self, step: Step) -> list[WeightedBatch]:
        return weighted_by_targets(step, self.distributed)

    def loss(self, forward: Forward, batch: WeightedBatch) -> Tensor:
        return forward(**batch.inputs).loss * batch.weight


def weighted_by_targets(step: Step, distributed: DistributedContext) -> list[WeightedBatch]:
    """Return this rank's forward passes, each weighted by its share of the step's targets. All ranks call it."""
    device, parallel, ranks = distributed.device, distributed.parallel, distributed.world_size
    inputs = [send_to_device(batch.inputs, device, non_blocking=True) for batch in step.micro_batches]
    if parallel.data_size < ranks:  # ranks share rows, and a shard's loss already carries its weight
        return [WeightedBatch(shard, 1) for shard in parallel.shard(inputs)]
    # The model returns the mean over a micro-batch's own targets.
    weights = [batch.targets / step.targets * ranks for batch in step.micro_batches]
    return list(map(WeightedBatch, inputs, weights))
