"""The accelerator that a patched trainer sees, in which each sequence-parallel group is one process."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply, send_to_device, slice_tensors
from torch import Tensor
from torch.utils.data import DataLoader

from longctx.hf.trainers.loaders import prepare_loader
from longctx.parallel.groups import Group

T = TypeVar("T")


@dataclass(frozen=True)
class GroupAccelerator:
    """Stands in for an `Accelerator` while a trainer loads data, computes losses and gathers metrics.

    Data is divided among groups, and each group's first rank speaks for it when results are gathered. Everything else
    goes to the real accelerator, so models are still wrapped, and their gradients averaged, over all ranks.
    """

    real: Accelerator
    group: Group  # this rank's sequence-parallel group
    allows_short_batches: bool
    groups_with_rows: int | None = None  # during a step; in a short batch, the later groups hold only filler
    loaders: weakref.WeakSet[DataLoader] = field(default_factory=weakref.WeakSet)  # those that were prepared here

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("real"), name)

    @property
    def num_processes(self) -> int:
        return self.real.num_processes // self.group.size

    @property
    def process_index(self) -> int:
        return self.real.process_index // self.group.size

    @property
    def is_counted(self) -> bool:
        """Whether this rank's values count. Those of a group's other ranks repeat them, and filler does not count."""
        return self.group.rank == 0 and (self.groups_with_rows is None or self.process_index < self.groups_with_rows)

    def in_step(self, groups_with_rows: int) -> GroupAccelerator:
        return replace(self, groups_with_rows=groups_with_rows)

    def prepare(self, *objects: Any, **kwargs: Any) -> Any:
        if not any(isinstance(one, DataLoader) for one in objects):
            return self.real.prepare(*objects, **kwargs)
        (loader,) = objects
        return self.prepare_data_loader(loader)

    def prepare_data_loader(self, loader: DataLoader) -> DataLoader:
        prepared = prepare_loader(loader, self.real, self.process_index, self.num_processes, self.allows_short_batches)
        self.loaders.add(prepared)
        return prepared

    def gather(self, tensors: T) -> T:
        """Concatenate each group's tensors, which may differ in their first dimension."""
        return recursively_apply(self._gather_tensor, tensors, error_on_other_type=True)

    def gather_object(self, objects: list[T]) -> list[T]:
        return gather_object(objects if self.is_counted else [])

    def gather_for_metrics(self, data: Any, use_gather_object: bool = False) -> Any:
        """Gather tensors or objects, and cut an evaluation's last batch down to the rows that the dataset has."""
        state = self.real.gradient_state
        # During a step, trainers gather one value for each process, which cutting by rows would lose.
        is_last = self.groups_with_rows is None and state.end_of_dataloader and state.remainder > 0
        rows = slice(state.remainder if is_last else None)
        if use_gather_object or not _holds_only_tensors(data):
            return self.gather_object(data)[rows]
        return slice_tensors(self.gather(data), rows)

    def reduce(self, tensors: T, reduction: str = "sum", scale: float = 1.0) -> T:
        def reduce_one(tensor: Tensor) -> Tensor:
            parts = self._stack(tensor)
            return parts.sum(0) / len(parts) if reduction == "mean" else parts.sum(0)

        return recursively_apply(reduce_one, tensors, error_on_other_type=True)

    def from_first_rank(self, value: T) -> T:
        """Return the value that this group's first rank has. Use `batch_from_first_rank` if it holds tensors."""
        if self.group.size == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, group=self.group.handle, group_src=0)
        return box[0]

    def batch_from_first_rank(self, batch: T) -> T:
        if self.group.size == 1:
            return batch
        # A pickled tensor would be rebuilt on the sender's GPU.
        received = self.from_first_rank(send_to_device(batch, "cpu") if self.group.rank == 0 else None)
        return batch if self.group.rank == 0 else send_to_device(received, self.real.device)

    def _gather_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.ndim == 0:
            return self._stack(tensor)
        own = tensor.detach()[: None if self.is_counted else 0]
        lengths = self._stack(torch.tensor(len(own), device=self.real.device)).tolist()
        padded = own.new_zeros(max(*lengths, 1), *own.shape[1:])
        padded[: len(own)] = own
        return torch.cat([part[:length] for part, length in zip(self._stack(padded), lengths, strict=True)])

    def _stack(self, tensor: Tensor) -> Tensor:
        """Stack the tensors of the ranks that count. It has the same shape on all ranks."""
        return self.real.gather(tensor.detach()[None])[:: self.group.size][: self.groups_with_rows]


def _holds_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
