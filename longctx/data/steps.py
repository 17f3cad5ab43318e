"""Which rows each optimizer step takes, and the tensors that one rank makes of its share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longctx.config import Recipe
from longctx.data.documents import Document
from longctx.data.documents.branches import apart
from longctx.data.mix import Mix
from longctx.data.packing import deal
from longctx_kernels.layers.cross_entropy import IGNORE

# A rank with no rows left must still join the backward's collectives.
FILLER = Document(np.zeros(1, dtype=np.int64), None)


class MicroBatch(NamedTuple):
    inputs: dict[str, Tensor]
    targets: int
    documents: Sequence[int] = ()  # by their numbers in the mix, in the order in which they lie; none for a filler


class Step(NamedTuple):
    number: int  # from 1
    micro_batches: list[MicroBatch]  # this rank's
    documents: np.ndarray  # all ranks', by their numbers in the mix
    lengths: np.ndarray  # of those; a prefix that branches share counts once
    targets: int  # on all ranks
    epoch: float  # once the step is done
    sequences: tuple[np.ndarray, np.ndarray] | None = None  # of `Mix.sequences`; documents without branches need none

    def flops(self, of_documents: Callable[[np.ndarray], float]) -> float:
        """Return the step's FLOPs, given what returns those of plain documents from their lengths."""
        whole, shared = self.sequences or (self.lengths, self.lengths[:0])
        return of_documents(whole) - of_documents(shared)


class Steps:
    """The order of rows follows from the seed and the data alone. An epoch's last step takes the rows left."""

    def __init__(self, mix: Mix, recipe: Recipe, rank: int = 0, ranks: int = 1) -> None:
        self.mix, self._recipe, self._rank, self._ranks = mix, recipe, rank, ranks
        self.rows_per_step = recipe.per_device_train_batch_size * recipe.gradient_accumulation_steps * ranks
        self.per_epoch = math.ceil(mix.rows_per_epoch / self.rows_per_step)
        self._order_of = functools.lru_cache(1)(mix.order)

    @staticmethod
    def once_through(mix: Mix, recipe: Recipe, rank: int = 0, ranks: int = 1) -> "Steps":
        """Return steps that take each row of a held-out mix once."""
        return Steps(mix, dataclasses.replace(recipe, max_steps=None, num_train_epochs=1, streaming=False), rank, ranks)

    def __len__(self) -> int:
        return self._recipe.max_steps or math.ceil(self._recipe.num_train_epochs * self.per_epoch)

    def __iter__(self) -> Iterator[Step]:
        return self.after(0)

    def after(self, done: int) -> Iterator[Step]:
        return (self[index] for index in range(done, len(self)))

    def __getitem__(self, index: int) -> Step:
        """Return the step that follows `index` others."""
        (epoch, place), rows = divmod(index, self.per_epoch), self._rows(index)
        documents = np.concatenate(rows)
        return Step(
            index + 1,
            self._micro_batches(rows),
            documents,
            self.mix.lengths[documents],
            int(self.mix.targets[documents].sum()),
            epoch + (place * self.rows_per_step + len(rows)) / self.mix.rows_per_epoch,
            self.mix.sequences(documents),
        )

    def documents(self, index: int) -> np.ndarray:
        """Return that step's `documents`, without reading their tokens."""
        return np.concatenate(self._rows(index))

    def _rows(self, index: int) -> list[list[int]]:
        epoch, place = divmod(index, self.per_epoch)
        first = place * self.rows_per_step
        return [self.mix.rows[row] for row in self._order_of(epoch)[first : first + self.rows_per_step]]

    def _micro_batches(self, rows: list[list[int]]) -> list[MicroBatch]:
        size = self._recipe.per_device_train_batch_size
        sequences = (self.mix.sequences(np.array(row)) for row in rows)
        attention = [int(np.square(lengths).sum() - np.square(shared).sum()) for lengths, shared in sequences]
        own = deal(attention, self._ranks)[self._rank]
        micro_batches = []
        for first in range(0, math.ceil(len(rows) / self._ranks), size):
            numbers = [document for row in own[first : first + size] for document in rows[row]]
            documents = [self.mix[number] for number in numbers]
            micro_batches.append(micro_batch(documents or [FILLER], self._recipe.packing)._replace(documents=numbers))
        return micro_batches


def micro_batch(documents: list[Document], packing: bool) -> MicroBatch:
    documents = [part for document in documents for part in apart(document)]
    return MicroBatch(_inputs(documents, packing), sum(document.targets for document in documents))


def _inputs(documents: list[Document], packing: bool) -> dict[str, Tensor]:
    ids = [torch.tensor(document.input_ids, dtype=torch.int64) for document in documents]
    labels = [
        tokens if document.labels is None else torch.tensor(document.labels, dtype=torch.int64)
        for tokens, document in zip(ids, documents, strict=True)
    ]
    columns = {"input_ids": ids, "labels": labels}
    is_padded = not packing and len(documents) > 1  # packed rows lie end to end
    is_branched = any(len(document.branches) for document in documents)
    if is_branched or not is_padded:
        columns["position_ids"] = [torch.from_numpy(document.positions()) for document in documents]
    if is_branched:
        columns["branch_starts"] = list(map(_branch_starts, documents))
    if not is_padded:
        return {name: torch.cat(parts)[None] for name, parts in columns.items()}
    columns["attention_mask"] = [torch.ones_like(tokens) for tokens in ids]
    return {
        name: pad_sequence(parts, batch_first=True, padding_value=IGNORE if name == "labels" else 0)
        for name, parts in columns.items()
    }


def _branch_starts(document: Document) -> Tensor:
    flags = np.zeros(len(document.input_ids), bool)
    flags[document.branches[:, 0]] = True
    return torch.from_numpy(flags)
