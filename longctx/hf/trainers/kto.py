"""What KTO needs with several groups: its KL term must be estimated over the global micro-batch.

KTO estimates that term by scoring each prompt with the completion of the row before it in its batch.
"""

import functools
from typing import Any

from datasets import Dataset, IterableDataset
from torch import Tensor
from transformers import Trainer

from longctx._compat.trl import KTO_COMPLETION, KTO_MISMATCHED_COMPLETION, KTO_PREPARE_DATASET, KTO_SCORE_MISMATCHED
from longctx.hf.overrides import Forward, override
from longctx.hf.trainers.accelerator import GroupAccelerator
from longctx_kernels.runtime import say_once


def install(trainer: Trainer, accelerator: GroupAccelerator) -> None:
    if accelerator.num_processes == 1 or not trainer.calculate_KL:
        return
    if trainer.args.precompute_ref_log_probs:
        say_once("the reference's log-probabilities are precomputed, so KTO's KL term keeps each group's own pairs")
        return
    pair = functools.partial(_paired, accelerator, trainer.args.per_device_train_batch_size * accelerator.num_processes)
    trainer.train_dataset = pair(trainer.train_dataset)
    if isinstance(trainer.eval_dataset, dict):
        trainer.eval_dataset = {name: pair(dataset) for name, dataset in trainer.eval_dataset.items()}
    elif trainer.eval_dataset is not None:
        trainer.eval_dataset = pair(trainer.eval_dataset)
    override(trainer, lambda _, stock, *args, **kwargs: pair(stock(*args, **kwargs)), KTO_PREPARE_DATASET)
    override(trainer, _score_mismatched, KTO_SCORE_MISMATCHED)


def _paired(
    accelerator: GroupAccelerator, batch_size: int, dataset: Dataset | IterableDataset
) -> Dataset | IterableDataset:
    with accelerator.real.main_process_first():  # the others then find the result in datasets' cache
        return dataset.map(_rotate_completions, batched=True, batch_size=batch_size)


def _rotate_completions(rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
    *others, last = rows[KTO_COMPLETION]
    return {KTO_MISMATCHED_COMPLETION: [last, *others]}


def _score_mismatched(trainer: Trainer, stock: Forward, *args: Any, **kwargs: Any) -> Tensor:
    """Return the scores of all groups' rows. The trainer would average groups' means, however few rows one has."""
    return trainer.accelerator.gather(stock(*args, **kwargs))
