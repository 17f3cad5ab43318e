"""`patch_trainer`."""

import dataclasses
from typing import Any, TypeVar

from transformers import Trainer

from longctx.hf.batch.sharding import SequenceParallel
from longctx.hf.model_info import ModelInfo
from longctx.hf.overrides import restore
from longctx.hf.patch import apply_patch, check_patchable, options_of
from longctx.hf.state import PatchOptions
from longctx.hf.trainers import grpo, kto
from longctx.hf.trainers.accelerator import GroupAccelerator
from longctx.hf.trainers.steps import TrainerSteps
from longctx.hf.trainers.support import check_supported, models_of, predicts_tokens, trl_name
from longctx.parallel.groups import Group

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def patch_trainer(
    trainer: AnyTrainer, sequence_parallel_size: int = 1, *, ring_size: int | None = None, **patch_keywords: Any
) -> AnyTrainer:
    """Patch a trainer's models, and make it train as one process would on the same global batch, in place.

    Every rank calls it, after building the trainer and before training.

    Args:
        trainer: transformers' `Trainer`, TRL's SFT, DPO, KTO or GRPO trainer, or a subclass of one of these.
        sequence_parallel_size: ranks that share each batch, and split its tokens. The trainer takes such a group for
            one device: `per_device_train_batch_size` counts the rows of a group.
        ring_size: as for `SequenceParallel`.
        patch_keywords: those of `patch`. A model that is already patched keeps the options that are not given here.
    """
    check_supported(trainer, sequence_parallel_size)
    options = dataclasses.replace(options_of(trainer.model) or PatchOptions(), **patch_keywords)
    for model in models_of(trainer):
        check_patchable(ModelInfo.of(model))
    parallel = None
    if sequence_parallel_size != 1 or ring_size is not None:
        parallel = SequenceParallel(
            sequence_parallel_size, ModelInfo.of(trainer.model).model.config, ring_size=ring_size
        )
    group = Group(0, 1) if parallel is None else parallel.groups.sequence
    name = trl_name(trainer)
    # GRPO gives each completion its advantage by its place in the global batch, so all groups need equally many rows.
    accelerator = GroupAccelerator(trainer.accelerator, group, allows_short_batches=name != "GRPOTrainer")
    if name == "GRPOTrainer":
        grpo.check_batch_sizes(trainer, accelerator)

    for model in models_of(trainer):
        apply_patch(model, options)
    if trainer.is_fsdp_enabled:  # patched layers checkpoint themselves, and keep attention's result as they do
        trainer.accelerator.state.fsdp_plugin.activation_checkpointing = False
    restore(trainer)
    if predicts_tokens(trainer):
        TrainerSteps(accelerator, parallel).install(trainer)
    if name == "GRPOTrainer":
        grpo.install(trainer, accelerator)
    if name == "KTOTrainer":
        kto.install(trainer, accelerator)
    return trainer
