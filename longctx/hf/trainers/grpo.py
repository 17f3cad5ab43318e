"""What GRPO needs under sequence parallelism: a group's ranks must train on the same completions, in the same order."""

import functools
from typing import Any

import torch.distributed as dist
from transformers import Trainer, set_seed

from longctx._compat.trl import GRPO_GENERATE, GRPO_NEXT_BATCH, grpo_gathering_with, resize_grpo_completion_logs
from longctx.hf.overrides import Forward, override, restore
from longctx.hf.trainers.accelerator import GroupAccelerator
from longctx.parallel.groups import Group
from longctx_kernels.runtime import say_once


def check_batch_sizes(trainer: Trainer, accelerator: GroupAccelerator) -> None:
    """Raise unless batches still hold all the completions of their prompts, now that a group counts as one device."""
    args, groups = trainer.args, accelerator.num_processes
    if (completions := _generation_batch_size(trainer, accelerator)) % args.num_generations:
        raise ValueError(
            f"per_device_train_batch_size {args.per_device_train_batch_size} x {groups} sequence-parallel groups x "
            f"steps_per_generation {args.steps_per_generation} is {completions} completions at a time, "
            f"which num_generations {args.num_generations} must divide"
        )
    evaluates = args.do_eval and args.eval_strategy != "no"
    if evaluates and args.per_device_eval_batch_size * groups % trainer.num_generations_eval:
        raise ValueError(
            f"the {trainer.num_generations_eval} generations of an evaluation must divide "
            f"per_device_eval_batch_size {args.per_device_eval_batch_size} x {groups} sequence-parallel groups"
        )


def install(trainer: Trainer, accelerator: GroupAccelerator) -> None:
    args, completions = trainer.args, _generation_batch_size(trainer, accelerator)
    if completions != args.generation_batch_size:  # the config has worked it out from the number of ranks
        say_once(
            f"a sequence-parallel group counts as one device, so generation_batch_size is {completions} and not "
            f"{args.generation_batch_size}; steps_per_generation sets it"
        )
        args.generation_batch_size = completions
        resize_grpo_completion_logs(trainer)
    if trainer.use_vllm:
        restore(trainer.vllm_generation)
    if accelerator.group.size == 1:
        return
    # GRPOTrainer has seeded each rank by its number. Ranks that sample alike also finish together.
    if accelerator.process_index != accelerator.real.process_index:
        set_seed(args.seed + accelerator.process_index)
    override(trainer, functools.partial(_generate, accelerator), GRPO_GENERATE)
    override(trainer, functools.partial(_next_batch, accelerator), GRPO_NEXT_BATCH)
    if trainer.use_vllm:
        override(trainer.vllm_generation, functools.partial(_generate_in_parts, accelerator.group), "generate")


def _generation_batch_size(trainer: Trainer, accelerator: GroupAccelerator) -> int:
    return trainer.args.per_device_train_batch_size * accelerator.num_processes * trainer.args.steps_per_generation


def _generate(accelerator: GroupAccelerator, _trainer: Trainer, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """Return the first rank's completions. All ranks generate, since a sharded engine needs them to gather weights."""
    return accelerator.from_first_rank(stock(*args, **kwargs))


def _next_batch(accelerator: GroupAccelerator, _trainer: Trainer, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """Return the first rank's micro-batch. Each rank shuffles its completions with its own random numbers."""
    with grpo_gathering_with(accelerator.gather, accelerator.gather_object):
        return accelerator.batch_from_first_rank(stock(*args, **kwargs))


def _generate_in_parts(
    group: Group, _vllm: object, stock: Forward, prompts: list[list[int]], **kwargs: Any
) -> tuple[list[Any] | None, ...]:
    """Have each rank ask vLLM for a part of the group's prompts, and return the results for all of them.

    A vLLM server is sent the prompts of all ranks, and takes them for the global batch.
    """
    start, stop = (len(prompts) * rank // group.size for rank in (group.rank, group.rank + 1))
    parts: list[Any] = [None] * group.size
    dist.all_gather_object(parts, stock(prompts=prompts[start:stop], **kwargs), group=group.handle)
    return tuple(
        [value for part in field for value in part or ()] if any(field) else None for field in zip(*parts, strict=True)
    )
