"""Sequence parallelism for a patched model: cutting a batch into the inputs of one rank."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, overload

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedConfig

from longctx.hf.batch.context import BATCH_KEYWORD
from longctx.hf.batch.documents import Documents, text_positions
from longctx.hf.batch.masks import real_tokens
from longctx.hf.batch.shard import Shard
from longctx.hf.model_info import layer_shapes
from longctx.parallel.groups import Groups
from longctx_kernels.layers.cross_entropy import IGNORE

_UNDERSTOOD = {
    "input_ids", "labels", "shift_labels", "attention_mask", "position_ids", "branch_starts", "seq_idx",
    "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "use_cache",
}  # fmt: skip


class SequenceParallel:
    """Groups of `size` ranks that each train on one sequence together. Every rank makes one, with the same arguments.

    Args:
        size: ranks that share a sequence; it divides the number of processes.
        config: the model's config, for its number of KV heads.
        ring_size: how much of `size` the ring takes, leaving the rest to Ulysses. By default, as little as it can.
    """

    def __init__(self, size: int, config: PreTrainedConfig, *, ring_size: int | None = None) -> None:
        divisible_heads = math.gcd(*(shape.kv_heads for shape in layer_shapes(config.get_text_config())))
        self.groups = Groups.create(size, divisible_heads, ring_size)

    def __str__(self) -> str:
        data, _, ring, ulysses = self.groups
        return f"data parallel {data.size} x ring {ring.size} x Ulysses {ulysses.size}"

    @property
    def data_rank(self) -> int:
        """The number of this rank's group. All ranks of a group load the same batches."""
        return self.groups.data.rank

    @property
    def data_size(self) -> int:
        return self.groups.data.size

    @overload
    def shard(self, batches: Mapping[str, Tensor]) -> dict[str, Any]: ...

    @overload
    def shard(self, batches: Sequence[Mapping[str, Tensor]]) -> list[dict[str, Any]]: ...

    def shard(self, batches: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]]) -> Any:
        """Return this rank's model inputs for one optimizer step, from a batch or micro-batches on the model's device.

        The model's losses then add up, and average over all ranks, to the mean over all the step's targets.
        """
        if isinstance(batches, Mapping):
            return self.shard([batches])[0]
        inputs, targets, fingerprints = zip(*map(self._cut, batches), strict=True)
        step_targets = self._count_and_compare(torch.stack(targets).sum(), torch.stack(fingerprints))
        for one, own_targets in zip(inputs, targets, strict=True):
            one[BATCH_KEYWORD].loss_weight = own_targets * self.data_size / step_targets.clamp(min=1)
        return list(inputs)

    def reduce_loss(self, loss: Tensor) -> Tensor:
        """Return the step's loss on all ranks, given the sum of this rank's. It is for logging, with no gradient."""
        total = loss.detach().clone()
        if dist.is_initialized():
            dist.all_reduce(total)
        return total / (self.data_size * self.groups.sequence.size)

    def gather(self, output: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        """Return values such as logits for all the batch's real tokens, given this rank's [1, tokens, ...]."""
        return inputs[BATCH_KEYWORD].sequence.whole(output[0])

    def _cut(self, batch: Mapping[str, Tensor]) -> tuple[dict[str, Any], Tensor, Tensor]:
        if others := sorted(batch.keys() - _UNDERSTOOD):
            raise NotImplementedError(f"longctx cannot shard a batch's {others[0]}")
        input_ids, positions = batch["input_ids"], batch.get("position_ids")
        real = real_tokens(batch.get("attention_mask"), input_ids)
        documents = Documents.find(real, positions, batch.get("cu_seq_lens_q"), batch.get("seq_idx"))
        documents = documents.branching(batch.get("branch_starts"), positions)
        positions = documents.positions() if positions is None else text_positions(positions).expand(input_ids.shape)
        targets = documents.targets_from(batch.get("labels"), batch.get("shift_labels"), input_ids)
        if not real.any():  # the rank must still take part, so one token stays, with no target
            real = torch.arange(real.numel(), device=real.device).view(real.shape) == 0
            documents = Documents(real, real)

        shard = Shard(documents.end_to_end(), input_ids[real][None], positions[real][None], self.groups)
        inputs = {
            "input_ids": shard.local_part(shard.input_ids),
            "position_ids": shard.local_part(shard.position_ids),
            BATCH_KEYWORD: shard,
        }
        count = real.new_zeros((), dtype=torch.int64)
        if targets is not None:
            count = (targets != IGNORE).sum()
            inputs["shift_labels"] = shard.local_part(targets[real][None], IGNORE)
            inputs["num_items_in_batch"] = count.clamp(min=1) / self.groups.sequence.size
        order = torch.arange(1, shard.sequence.tokens + 1, device=real.device)
        return inputs, count, ((input_ids + positions + 1)[real] * order).sum() + count

    def _count_and_compare(self, targets: Tensor, fingerprints: Tensor) -> Tensor:
        """Count the targets of all groups, and refuse a data loader that gives a group's ranks different batches."""
        if not dist.is_initialized():
            return targets
        own = torch.stack([targets, fingerprints.sum()])
        everyones = own.new_empty(self.data_size, self.groups.sequence.size, 2)
        dist.all_gather(list(everyones.flatten(0, 1)), own)
        if (everyones != everyones[:, :1]).any():
            raise ValueError(
                "ranks that share a sequence were given different batches; "
                "divide the data by data_rank and data_size, not by the process's rank"
            )
        return everyones[:, 0, 0].sum()
