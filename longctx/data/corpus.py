"""A dataset's documents, tokenised once and memory-mapped from the `datasets` cache."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, Features, LargeList, Value
from datasets.exceptions import DatasetGenerationError
from datasets.fingerprint import Hasher

from longctx.config import UserError
from longctx.data.documents import Document, Encoder
from longctx.data.sources import read_records

CACHE_VERSION = 1  # raise it whenever the same files would give other documents
_FEATURES = Features(
    {
        "input_ids": LargeList(Value("int32")),
        "labels": LargeList(Value("int32")),  # empty if every token is a target
        "length": Value("int64"),
        "dropped_tokens": Value("int64"),
    }
)


class Corpus:
    def __init__(self, files: list[Path], encoder: Encoder, cache_dir: str | None = None) -> None:
        stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        try:
            table = Dataset.from_generator(
                functools.partial(_rows, files, encoder),
                _FEATURES,
                cache_dir,
                fingerprint=Hasher.hash([CACHE_VERSION, stamps, encoder]),
                writer_batch_size=max(2**22 // encoder.max_length, 1),
            )
        except DatasetGenerationError as error:
            raise (error.__cause__ or error) from None
        self._table = table.with_format("numpy")
        self.lengths: np.ndarray = table.data["length"].to_numpy()
        self.dropped_tokens = int(table.data["dropped_tokens"].to_numpy().sum())
        if not self.lengths.any():
            raise UserError("no document of the dataset has a token to learn from")

    def __getitem__(self, index: int) -> Document:
        row = self._table[index]
        return Document(row["input_ids"], row["labels"] if len(row["labels"]) else None)


def _rows(files: list[Path], encoder: Encoder) -> Iterator[dict[str, Any]]:
    empty = True
    for ids, labels, dropped in encoder.encode(record for file in files for record in read_records(file)):
        empty = False
        labels = ids[:0] if labels is None else labels
        yield {"input_ids": ids, "labels": labels, "length": len(ids), "dropped_tokens": dropped}
    if empty:
        raise UserError(
            f"the dataset is empty: {files[0]}{' and the other files hold' if files[1:] else ' holds'} no text"
        )
