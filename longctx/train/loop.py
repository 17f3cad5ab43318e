"""A training run, from top to bottom. Whatever can be checked is checked before the weights load."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import send_to_device

from longctx.config import Recipe, UserError, as_list
from longctx.data.corpus import Corpus
from longctx.data.documents import Encoder
from longctx.data.sources import find_files
from longctx.data.steps import Step, Steps
from longctx.hf.export import export
from longctx.hf.flops import ModelFlops
from longctx.hf.loading import load_config, load_model, load_tokenizer, rehearse
from longctx.hf.sharding import SequenceParallel
from longctx.train.metrics import Meter
from longctx.train.optimizer import build_optimizer
from longctx.train.output import RunFolder
from longctx.train.progress import describe_data, progress_display


def train(recipe: Recipe) -> None:
    folder = RunFolder(recipe)
    files = find_files(as_list(recipe.dataset))
    config = load_config(recipe)
    rehearse(recipe, config)
    tokenizer = load_tokenizer(recipe)
    accelerator = _accelerator()
    device, is_main = accelerator.device, accelerator.is_main_process
    recipe = dataclasses.replace(recipe, dtype=recipe.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
    dtype = getattr(torch, str(recipe.dtype))

    try:
        parallel = SequenceParallel(recipe.sequence_parallel_size, config, ring_size=recipe.ring_size)
    except ValueError as error:
        raise UserError(str(error)) from None
    shard = parallel.shard if recipe.sequence_parallel_size > 1 else None

    encoder = Encoder(tokenizer, config.get_text_config().vocab_size, recipe.max_length, recipe.overlong)
    with accelerator.main_process_first():
        steps = Steps(Corpus(files, encoder), recipe, parallel.data_rank, parallel.data_size)
    accelerator.print(describe_data(steps, recipe.max_length))

    model = load_model(recipe, config, device)
    optimizer, schedule = build_optimizer(model, recipe, len(steps))
    meter = Meter(ModelFlops(model), device, accelerator.num_processes)
    wrapped = accelerator.prepare(model)

    with progress_display(len(steps), is_main) as show:
        meter.start()
        for number, step in enumerate(steps, 1):
            loss = _accumulate_gradients(accelerator, wrapped, step, dtype, shard)
            grad_norm = accelerator.clip_grad_norm_(wrapped.parameters(), recipe.max_grad_norm or math.inf).item()
            if not math.isfinite(loss + grad_norm):
                raise UserError(f"step {number} has loss {loss} and gradient norm {grad_norm}; lower learning_rate")
            learning_rate = schedule.get_last_lr()[0]
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            metrics = {"step": number, "loss": loss, "grad_norm": grad_norm, "learning_rate": learning_rate}
            metrics |= meter.lap(step)
            if is_main:
                folder.log(recipe, metrics)
                show(metrics)

    if is_main and recipe.save_final:
        export(model, tokenizer, dtype, folder.path)
        print(f"The trained model is in {folder.path / 'final'}")
    accelerator.wait_for_everyone()
    accelerator.end_training()


def _accelerator() -> Any:
    # Precision is ours: the recipe's dtype through autocast, over float32 trainable weights.
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no")
    kind = accelerator.distributed_type
    if kind not in (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU):
        raise UserError(f"the launcher asks for {kind.value}, but longctx train runs alone or under DDP")
    return accelerator


def _accumulate_gradients(
    accelerator: Any, model: Any, step: Step, dtype: torch.dtype, shard: Callable[[list[Any]], list[Any]] | None
) -> float:
    """Leave the gradient of the mean loss over all the step's targets, on all ranks, and return that loss."""
    device = accelerator.device
    batches = [send_to_device(batch.inputs, device, non_blocking=True) for batch in step.micro_batches]
    # DDP averages over ranks. A shard's loss already carries its weight.
    weights = [1 if shard else batch.targets / step.targets * accelerator.num_processes for batch in step.micro_batches]
    batches = shard(batches) if shard else batches
    total = torch.zeros((), device=device)
    for inputs, weight in zip(batches, weights, strict=True):
        with contextlib.nullcontext() if inputs is batches[-1] else accelerator.no_sync(model):
            try:
                # Autocast's cache would hold a 16-bit copy of every weight at once.
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
                    loss = model(**inputs).loss * weight
                accelerator.backward(loss * accelerator.gradient_accumulation_steps)  # it divides by the launcher's
            except torch.OutOfMemoryError:
                raise UserError(
                    f"the GPU ran out of memory on {inputs['input_ids'].numel()} tokens; set offload_activations "
                    "true, lora_r or sequence_parallel_size, or lower max_length or per_device_train_batch_size"
                ) from None
        total += loss.detach()
    return accelerator.reduce(total, "sum").item() / accelerator.num_processes
