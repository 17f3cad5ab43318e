"""One dataset's documents, tokenised once and memory-mapped from the `datasets` cache."""

import contextlib
import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import datasets
import numpy as np
from datasets import Dataset, Features, LargeList, Value
from datasets.exceptions import DatasetGenerationError
from datasets.fingerprint import Hasher
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from longctx.config import UserError
from longctx.data.documents import Document, Encoder, Fate
from longctx.data.sources import Files, Hub

CACHE_VERSION = 2  # raise it whenever the same files would give other documents
_FEATURES = Features(
    {
        "input_ids": LargeList(Value("int32")),
        "labels": LargeList(Value("int32")),  # empty if every token is a target
        "length": Value("int64"),
        "targets": Value("int64"),
        "dropped_tokens": Value("int64"),
        "checksum": Value("uint32"),
        "fate": Value("int8"),
        "is_chat": Value("bool"),
    }
)


class Enough(NamedTuple):
    """Reading stops at either."""

    tokens: float = math.inf
    documents: float = math.inf


class Corpus:
    """A document that was left out stays, with length 0, so that it can be counted."""

    def __init__(self, found: Files | Hub, encoder: Encoder, enough: Enough, cache_dir: str | None = None) -> None:
        self.source = found.source
        settings = dataclasses.asdict(self.source) | {"path": None, "weight": None}
        fingerprint = Hasher.hash([CACHE_VERSION, found.version, settings, tuple(enough), encoder.version])
        try:
            with _without_the_librarys_bar():
                table = Dataset.from_generator(
                    functools.partial(_rows, found, encoder, enough),
                    _FEATURES,
                    cache_dir,
                    fingerprint=fingerprint,
                    writer_batch_size=min(max(2**22 // encoder.max_length, 1), 1000),
                )
        except DatasetGenerationError as error:
            raise (error.__cause__ or error) from None
        self._table = table.select_columns(["input_ids", "labels"]).with_format("numpy")
        self.lengths, self.targets, self.checksums, self.fates = (
            table.data[name].to_numpy() for name in ("length", "targets", "checksum", "fate")
        )
        self.dropped_tokens = int(table.data["dropped_tokens"].to_numpy().sum())
        self.has_chat = bool(table.data["is_chat"].to_numpy().any())
        if not self.lengths.any():
            too_long = np.count_nonzero(self.fates == Fate.TOO_LONG)
            raise UserError(
                f"no document of {self.source.path} has a token to learn from: "
                f"{too_long:,} are too long, and {len(self.fates) - too_long:,} have no target"
            )

    @functools.cached_property
    def token_ids(self) -> np.ndarray:
        return np.unique(np.concatenate([np.unique(self[int(n)].input_ids) for n in np.flatnonzero(self.lengths)]))

    @functools.cached_property
    def target_ids(self) -> np.ndarray:
        documents = (self[int(n)] for n in np.flatnonzero(self.lengths))
        ids = np.unique(np.concatenate([np.unique((i if labels is None else labels)[1:]) for i, labels in documents]))
        return ids[ids >= 0]

    def __getitem__(self, index: int) -> Document:
        row = self._table[index]
        return Document(row["input_ids"], row["labels"] if len(row["labels"]) else None)


def _rows(found: Files | Hub, encoder: Encoder, enough: Enough) -> Iterator[dict[str, Any]]:
    seen = documents = tokens = too_long = longest = 0
    first_too_long = ""
    with _progress(found) as show:
        for origin, document, fate, dropped, is_chat in encoder.encode(
            found.records(), found.source.columns, found.date
        ):
            ids = document.input_ids.astype(np.int32)
            labels = ids[:0] if document.labels is None else document.labels.astype(np.int32)
            yield {
                "input_ids": ids, "labels": labels, "length": len(ids), "targets": document.targets,
                "dropped_tokens": dropped, "checksum": zlib.crc32(labels.data, zlib.crc32(ids.data)),
                "fate": int(fate), "is_chat": is_chat,
            }  # fmt: skip
            seen, documents, tokens = seen + 1, documents + bool(len(ids)), tokens + len(ids)
            if fate == Fate.TOO_LONG:
                too_long, longest = too_long + 1, max(longest, dropped)
                first_too_long = first_too_long or f"{origin}: {dropped} tokens"
            show(tokens)
            if tokens >= enough.tokens or documents >= enough.documents:
                break
    if not seen:
        raise UserError(f"the dataset is empty: {found.source.path} holds no text")
    if too_long and encoder.overlong == "error":
        raise UserError(
            f"{first_too_long} do not fit in max_length {encoder.max_length}. That goes for {too_long:,} of {seen:,} "
            f"documents, the longest with {longest} tokens; raise max_length, or set overlong to drop or truncate"
        )


@contextlib.contextmanager
def _progress(found: Files | Hub) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    console.out(f"Tokenising {found.source.path}", highlight=False)
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[tokens]:,} tokens"), TimeRemainingColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=found.size, tokens=0)
        yield lambda tokens: bar.update(task, completed=found.position, tokens=tokens)


@contextlib.contextmanager
def _without_the_librarys_bar() -> Iterator[None]:
    """It counts rows towards no total."""
    shown = not datasets.are_progress_bars_disabled()
    if shown:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            datasets.enable_progress_bars()
