"""The methods of `Trainer` that `patch_trainer` wraps. TRL's trainers inherit or override the same ones."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import slice_tensors
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer

from longctx._compat.trainer import TRACK_TOKENS
from longctx.hf.batch.sharding import SequenceParallel
from longctx.hf.implicit_state import swapped
from longctx.hf.loss.labels import without_crossing_labels
from longctx.hf.overrides import Forward, override
from longctx.hf.trainers.accelerator import GroupAccelerator
from longctx.hf.trainers.forward import sharding
from longctx.hf.trainers.loaders import SHORT_BATCH_KEY, ShortBatch
from longctx.hf.trainers.support import models_of, trl_name
from longctx_kernels.layers.cross_entropy import IGNORE
from longctx_kernels.runtime import say_once

_LABELS = ("shift_labels", "labels")


class TrainerSteps:
    """Runs a trainer's loading, training and evaluation steps with groups in place of processes.

    Only these methods see the `GroupAccelerator`. Saving and loading need each rank's own number.
    """

    def __init__(self, accelerator: GroupAccelerator, parallel: SequenceParallel | None) -> None:
        self._accelerator, self._parallel = accelerator, parallel
        self._short: ShortBatch | None = None  # if the step that is running has such a batch
        # A loader that the user divided may give a group's ranks different rows. Making those the same would drop
        # some, so they are left for `shard` to refuse.
        self._prepared_training_loader = self._prepared_evaluation_loader = False

    def install(self, trainer: Trainer) -> None:
        wrappers: dict[str, Forward] = {
            "get_train_dataloader": self._get_train_dataloader,
            "get_eval_dataloader": self._with_groups,
            "get_test_dataloader": self._with_groups,
            "get_batch_samples": self._get_batch_samples,
            "training_step": self._training_step,
            "evaluation_loop": self._evaluation_loop,
            "prediction_step": self._prediction_step,
            "compute_loss": self._compute_loss,
            "get_total_train_batch_size": self._get_total_train_batch_size,
            "floating_point_ops": self._floating_point_ops,
            TRACK_TOKENS: self._track_tokens,
        }
        for method, wrapper in wrappers.items():
            override(trainer, wrapper, method)
        if self._accelerator.num_processes > 1:  # or a group with few targets would count as much as one with many
            trainer.args.average_tokens_across_devices = True
        if trainer.label_smoother is not None or callable(trainer.compute_loss_func):
            say_once("label smoothing and compute_loss_func need a batch's whole logits, which take much memory")

    def _with_groups(self, trainer: Trainer, stock: Forward, *args: Any, **kwargs: Any) -> Any:
        with _seeing(trainer, self._accelerator):
            return stock(*args, **kwargs)

    def _get_train_dataloader(self, trainer: Trainer, stock: Forward) -> DataLoader:
        loader = self._with_groups(trainer, stock)
        self._prepared_training_loader = loader in self._accelerator.loaders
        return loader

    def _get_batch_samples(
        self, trainer: Trainer, stock: Forward, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        batches = (self._exact_batch(batch, self._prepared_training_loader) for batch in epoch_iterator)
        return self._with_groups(trainer, stock, batches, *args, **kwargs)

    def _training_step(
        self, trainer: Trainer, stock: Forward, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        with self._step(trainer, inputs) as inputs:
            return stock(model, inputs, *args, **kwargs)

    def _evaluation_loop(
        self, trainer: Trainer, stock: Forward, dataloader: DataLoader, *args: Any, **kwargs: Any
    ) -> Any:
        self._prepared_evaluation_loader = dataloader in self._accelerator.loaders
        with _seeing(trainer, self._accelerator):
            as_objects = trainer.args.eval_use_gather_object
            trainer.gather_function = functools.partial(
                trainer.accelerator.gather_for_metrics, use_gather_object=as_objects
            )
            return stock(dataloader, *args, **kwargs)

    def _prediction_step(
        self,
        trainer: Trainer,
        stock: Forward,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor | None, Any, Any]:
        with self._step(trainer, self._exact_batch(inputs, self._prepared_evaluation_loader)) as inputs:
            generates = getattr(trainer.args, "predict_with_generate", False)
            if not prediction_loss_only and not generates and trl_name(trainer) is None:  # TRL's get them by themselves
                inputs = {**inputs, "return_logits": True}
            loss, *outputs = stock(model, inputs, prediction_loss_only, *args, **kwargs)
        if (short := self._short) is not None:
            outputs = outputs if short.own_rows else slice_tensors(outputs, slice(0))
            if self._accelerator.dispatch_batches is not False:  # with which the loop learns a stream's last rows too
                self._accelerator.gradient_state.active_dataloader.remainder = short.rows
        if loss is not None and self._accelerator.num_processes > 1:
            # The loop weights each group's loss by its rows, so all must report that of the whole batch.
            loss = self._accelerator.reduce(loss, "mean")
        return loss, *outputs

    def _compute_loss(
        self, trainer: Trainer, stock: Forward, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._accelerator.num_processes == 1 or not isinstance(trainer.accelerator, GroupAccelerator):
            return stock(model, inputs, *args, **kwargs)
        items = kwargs.get("num_items_in_batch")
        weight = self._loss_weight(inputs, is_counted=items is not None)
        if items is not None and type(trainer).compute_loss is Trainer.compute_loss and not trainer.compute_loss_func:
            # Trainer multiplies the model's loss by the number of groups, a router's loss included. Dividing both the
            # count and the result by that number leaves the cross-entropy as it is, and averages the router's loss.
            groups = trainer.accelerator.groups_with_rows or self._accelerator.num_processes
            kwargs["num_items_in_batch"], weight = items / groups, weight / groups
        result = stock(model, inputs, *args, **kwargs)
        return (result[0] * weight, *result[1:]) if isinstance(result, tuple) else result * weight

    def _loss_weight(self, inputs: Mapping[str, Any], is_counted: bool) -> Tensor | float:
        """Return the factor on this group's loss with which the mean over groups is the global micro-batch's loss."""
        short, groups = self._short, self._accelerator.num_processes
        if is_counted:  # the trainer has divided by the targets of all groups
            return float(short is None or short.own_rows > 0)
        if name := next((name for name in _LABELS if inputs.get(name) is not None), None):  # a mean over own targets
            targets = (inputs[name][..., name == "labels" :] != IGNORE).sum()
            return targets * groups / self._accelerator.reduce(targets).clamp(min=1)
        return 1.0 if short is None else short.own_rows * groups / short.rows  # a mean over own rows

    def _get_total_train_batch_size(self, _trainer: Trainer, stock: Forward, *args: Any, **kwargs: Any) -> int:
        return stock(*args, **kwargs) // self._accelerator.group.size

    def _floating_point_ops(self, _trainer: Trainer, stock: Forward, inputs: Any) -> int:
        return stock(inputs) if self._accelerator_for(inputs).is_counted else 0  # the trainer sums them over all ranks

    def _track_tokens(self, trainer: Trainer, stock: Forward, inputs: Any) -> None:
        with _seeing(trainer, self._accelerator_for(inputs)):
            stock(inputs)

    @contextlib.contextmanager
    def _step(self, trainer: Trainer, inputs: Any) -> Iterator[Any]:
        """Set up one micro-batch's forward and backward, and yield its inputs as the trainer knows them."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(_seeing(trainer, self._accelerator_for(inputs)))
            if self._parallel is not None:
                stack.enter_context(sharding(models_of(trainer), self._parallel))
            self._short = _short_batch_of(inputs)
            yield inputs if self._short is None else {name: inputs[name] for name in inputs if name != SHORT_BATCH_KEY}

    def _exact_batch(self, batch: Any, from_prepared_loader: bool) -> Any:
        """Return the group's batch, in which only targets have labels."""
        if from_prepared_loader:  # a collator or a transform may be random
            batch = self._accelerator.batch_from_first_rank(batch)
        if not isinstance(batch, Mapping):  # GRPO's list of prompts
            return batch
        batch, short = without_crossing_labels(batch), _short_batch_of(batch)
        if short is not None and not short.own_rows:
            batch |= {name: torch.full_like(batch[name], IGNORE) for name in _LABELS if name in batch}
        return batch

    def _accelerator_for(self, inputs: Any) -> GroupAccelerator:
        short = _short_batch_of(inputs)
        return self._accelerator.in_step(self._accelerator.num_processes if short is None else short.groups_with_rows)


def _short_batch_of(inputs: Any) -> ShortBatch | None:
    return inputs.get(SHORT_BATCH_KEY) if isinstance(inputs, Mapping) else None


def _seeing(trainer: Trainer, accelerator: GroupAccelerator) -> contextlib.AbstractContextManager[None]:
    """Give the trainer this accelerator for a while. A single process has nothing to divide, and keeps its own."""
    if accelerator.real.num_processes == 1:
        return contextlib.nullcontext()
    return swapped(vars(trainer), "accelerator", accelerator)
