"""Which rows each optimizer step takes, and the tensors that one rank makes of its share."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longctx.config import Recipe
from longctx.data.corpus import Corpus
from longctx.data.documents import Document
from longctx.data.packing import pack
from longctx_kernels.layers.cross_entropy import IGNORE

# A rank with no rows left must still join the backward's collectives.
_FILLER = Document(np.zeros(1, dtype=np.int64), None)


class MicroBatch(NamedTuple):
    inputs: dict[str, Tensor]
    targets: int


class Step(NamedTuple):
    micro_batches: list[MicroBatch]  # this rank's
    documents: list[Document]  # all ranks'
    targets: int  # on all ranks
    epoch: float  # once the step is done


class Steps:
    """The order of rows follows from the seed and the data alone. An epoch's last step takes the rows left."""

    def __init__(self, corpus: Corpus, recipe: Recipe, rank: int = 0, ranks: int = 1) -> None:
        self.corpus, self._recipe, self._rank, self._ranks = corpus, recipe, rank, ranks
        if recipe.packing:
            self.rows = pack(corpus.lengths, recipe.max_length)
        else:
            self.rows = [[document] for document in np.flatnonzero(corpus.lengths).tolist()]
        self._rows_per_step = recipe.per_device_train_batch_size * recipe.gradient_accumulation_steps * ranks

    def __len__(self) -> int:
        per_epoch = math.ceil(len(self.rows) / self._rows_per_step)
        return self._recipe.max_steps or math.ceil(self._recipe.num_train_epochs * per_epoch)

    def __iter__(self) -> Iterator[Step]:
        return itertools.islice(self._endless(), len(self))

    def _endless(self) -> Iterator[Step]:
        for epoch in itertools.count():
            order = np.random.default_rng([self._recipe.seed, epoch]).permutation(len(self.rows))
            for first in range(0, len(order), self._rows_per_step):
                chosen = order[first : first + self._rows_per_step]
                rows = [[self.corpus[document] for document in self.rows[row]] for row in chosen]
                yield self._step(rows, epoch + (first + len(chosen)) / len(order))

    def _step(self, rows: list[list[Document]], epoch: float) -> Step:
        size = self._recipe.per_device_train_batch_size
        own = rows[self._rank :: self._ranks]
        micro_batches = []
        for first in range(0, math.ceil(len(rows) / self._ranks), size):
            documents = [document for row in own[first : first + size] for document in row] or [_FILLER]
            micro_batches.append(MicroBatch(self._inputs(documents), sum(d.targets for d in documents)))
        everyones = [document for row in rows for document in row]
        return Step(micro_batches, everyones, sum(document.targets for document in everyones), epoch)

    def _inputs(self, documents: list[Document]) -> dict[str, Tensor]:
        ids = [torch.tensor(document.input_ids, dtype=torch.int64) for document in documents]
        labels = [
            tokens if document.labels is None else torch.tensor(document.labels, dtype=torch.int64)
            for tokens, document in zip(ids, documents, strict=True)
        ]
        if self._recipe.packing or len(documents) == 1:  # packed rows lie end to end, which needs no padding
            positions = [torch.arange(len(tokens)) for tokens in ids]
            columns = {"input_ids": ids, "labels": labels, "position_ids": positions}
            return {name: torch.cat(parts)[None] for name, parts in columns.items()}
        return {
            "input_ids": pad_sequence(ids, batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORE),
            "attention_mask": pad_sequence([torch.ones_like(tokens) for tokens in ids], batch_first=True),
        }
