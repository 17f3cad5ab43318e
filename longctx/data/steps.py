"""Which rows each optimizer step takes, and the tensors that one rank makes of its share."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longctx.config import Recipe
from longctx.data.documents import Document
from longctx.data.mix import Mix
from longctx.data.packing import deal
from longctx_kernels.layers.cross_entropy import IGNORE

# A rank with no rows left must still join the backward's collectives.
FILLER = Document(np.zeros(1, dtype=np.int64), None)


class MicroBatch(NamedTuple):
    inputs: dict[str, Tensor]
    targets: int


class Step(NamedTuple):
    number: int  # from 1
    micro_batches: list[MicroBatch]  # this rank's
    documents: np.ndarray  # all ranks', by their numbers in the mix
    lengths: np.ndarray  # of those
    targets: int  # on all ranks
    epoch: float  # once the step is done


class Steps:
    """The order of rows follows from the seed and the data alone. An epoch's last step takes the rows left."""

    def __init__(self, mix: Mix, recipe: Recipe, rank: int = 0, ranks: int = 1) -> None:
        self.mix, self._recipe, self._rank, self._ranks = mix, recipe, rank, ranks
        self.rows_per_step = recipe.per_device_train_batch_size * recipe.gradient_accumulation_steps * ranks
        self._per_epoch = math.ceil(mix.rows_per_epoch / self.rows_per_step)

    def __len__(self) -> int:
        return self._recipe.max_steps or math.ceil(self._recipe.num_train_epochs * self._per_epoch)

    def __iter__(self) -> Iterator[Step]:
        return self.after(0)

    def after(self, done: int) -> Iterator[Step]:
        order_of = functools.lru_cache(1)(self.mix.order)
        for index in range(done, len(self)):
            epoch, place = divmod(index, self._per_epoch)
            first = place * self.rows_per_step
            rows = [self.mix.rows[row] for row in order_of(epoch)[first : first + self.rows_per_step]]
            documents = np.concatenate(rows)
            yield Step(
                index + 1,
                self._micro_batches(rows),
                documents,
                self.mix.lengths[documents],
                int(self.mix.targets[documents].sum()),
                epoch + (first + len(rows)) / self.mix.rows_per_epoch,
            )

    def _micro_batches(self, rows: list[list[int]]) -> list[MicroBatch]:
        size = self._recipe.per_device_train_batch_size
        pairs = [int(np.square(self.mix.lengths[row]).sum()) for row in rows]
        own = deal(pairs, self._ranks)[self._rank]
        micro_batches = []
        for first in range(0, math.ceil(len(rows) / self._ranks), size):
            documents = [self.mix[document] for row in own[first : first + size] for document in rows[row]]
            micro_batches.append(micro_batch(documents or [FILLER], self._recipe.packing))
        return micro_batches


def micro_batch(documents: list[Document], packing: bool) -> MicroBatch:
    return MicroBatch(_inputs(documents, packing), sum(document.targets for document in documents))


def _inputs(documents: list[Document], packing: bool) -> dict[str, Tensor]:
    ids = [torch.tensor(document.input_ids, dtype=torch.int64) for document in documents]
    labels = [
        tokens if document.labels is None else torch.tensor(document.labels, dtype=torch.int64)
        for tokens, document in zip(ids, documents, strict=True)
    ]
    if packing or len(documents) == 1:  # packed rows lie end to end, which needs no padding
        positions = [torch.arange(len(tokens)) for tokens in ids]
        columns = {"input_ids": ids, "labels": labels, "position_ids": positions}
        return {name: torch.cat(parts)[None] for name, parts in columns.items()}
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORE),
        "attention_mask": pad_sequence([torch.ones_like(tokens) for tokens in ids], batch_first=True),
    }
