"""Dividing a trainer's data among groups, so that together they get exactly the batches of one process.

accelerate completes an epoch's last batch with rows from its start, which then count twice. Here that batch stays
short, and says so: the groups get as many rows as there are, and one that gets none runs a row that does not count.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, Dataset, IterableDataset

SHORT_BATCH_KEY = "longctx_short_batch"

_LOADER_SETTINGS = (
    "num_workers", "pin_memory", "drop_last", "timeout", "worker_init_fn", "multiprocessing_context", "generator",
    "prefetch_factor", "persistent_workers",
)  # fmt: skip


class ShortBatch(NamedTuple):
    """What a group must know of a global batch that has fewer rows than the others."""

    own_rows: int  # 0 if this group's row is filler
    rows: int
    groups_with_rows: int


def prepare_loader(
    loader: DataLoader, accelerator: Accelerator, group: int, groups: int, allows_short_batches: bool
) -> DataLoader:
    """Return a loader of the batches of the group numbered `group`, as `Accelerator.prepare` does for a process."""
    config = accelerator.dataloader_config
    is_stream = isinstance(loader.dataset, IterableDataset)  # whose length does not tell of its last batch
    if (groups > 1 or is_stream) and allows_short_batches and loader.batch_size and not config.split_batches:
        loader, group, groups = _of_global_batches(loader, _OwnRows(group, loader.batch_size, groups)), 0, 1
    return prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=groups,
        process_index=group,
        split_batches=config.split_batches,
        put_on_device=accelerator.device_placement,
        # All ranks must shuffle alike. Unless a sampler has its own seed, it draws from torch's global generator.
        rng_types=None if config.use_seedable_sampler else ["torch", "generator"],
        dispatch_batches=False,  # which would give every rank other rows
        even_batches=config.even_batches,
        use_seedable_sampler=config.use_seedable_sampler,
        data_seed=config.data_seed,
        non_blocking=config.non_blocking,
        use_stateful_dataloader=config.use_stateful_dataloader,
    )


class _OwnRows(NamedTuple):
    """One group's place in each global batch."""

    group: int
    batch_size: int
    groups: int

    def among(self, rows: int) -> range:
        """Return which of a global batch's rows the group runs. If none is its own, the first is its filler."""
        return self.real_among(rows) or range(1)

    def real_among(self, rows: int) -> range:
        return range(rows)[self.group * self.batch_size :][: self.batch_size]


def _of_global_batches(loader: DataLoader, own: _OwnRows) -> DataLoader:
    """Return the loader that one process would have, except that it collates only this group's rows."""
    is_stream = isinstance(loader.dataset, IterableDataset)
    return DataLoader(
        loader.dataset if is_stream else _ReadingOwnRows(loader.dataset, own),
        batch_size=own.batch_size * own.groups,
        sampler=None if is_stream else loader.sampler,
        collate_fn=_CollatingOwnRows(loader.collate_fn, own),
        **{name: getattr(loader, name) for name in _LOADER_SETTINGS},
    )


@dataclass
class _ReadingOwnRows(Dataset):
    """A dataset that fills a global batch with None in place of other groups' rows, which may be slow to read."""

    dataset: Any
    own: _OwnRows

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        own = self.own.among(len(indices))
        return [self.dataset[index] if place in own else None for place, index in enumerate(indices)]

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)


@dataclass
class _CollatingOwnRows:
    collate: Callable[[list[Any]], Mapping[str, Any]]
    own: _OwnRows

    def __call__(self, rows: list[Any]) -> Mapping[str, Any]:
        own, count = self.own, len(rows)
        batch = self.collate([rows[place] for place in own.among(count)])
        if count == own.batch_size * own.groups:
            return batch
        short = ShortBatch(len(own.real_among(count)), count, math.ceil(count / own.batch_size))
        return {**batch, SHORT_BATCH_KEY: short}
