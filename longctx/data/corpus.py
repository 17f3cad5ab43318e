"""One dataset's documents, tokenized once and then read from the cache."""

import contextlib
import copy
import hashlib
import math
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from longctx.data import cache
from longctx.data.documents import Document, Encoder, Status
from longctx.data.notes import BRANCHED_TURNS, PARTS, Note, Notes, Topic, remark
from longctx.data.sources import Files, Found, Loaded
from longctx.errors import UserError

# The keys of a source that change its documents. The others say where it is, or how much of the documents to take.
_READING_KEYS = ("subset", "split", "format", "columns", "ignore_columns", "select_columns", "max_tokens")


class ReadLimit(NamedTuple):
    """Reading stops with the document that reaches either."""

    tokens: float = math.inf
    documents: float = math.inf


class Corpus:
    """A document that was left out stays, with length 0, so that it can be counted."""

    def __init__(
        self, found: Found, encoder: Encoder, limit: ReadLimit | None = None, cache_dir: str | None = None
    ) -> None:
        self.found, self.source, limit = found, found.source, limit or ReadLimit()
        self.reading = encoder.reading
        settings = [getattr(self.source, name) for name in _READING_KEYS]
        key = hashlib.sha256(ascii([found.version, settings, [*map(float, limit)], encoder.version]).encode())
        scratch = found.scratch if isinstance(found, Loaded) else None
        self._folder = Path(cache_dir or scratch or cache.root(), key.hexdigest()[:32])
        arrays, about = _cached(self._folder, found) or _build(self._folder, found, encoder, limit)

        self._index = index = np.array(arrays["index"])
        self._input_ids, self._labels = arrays["input_ids"], arrays["labels"]
        self._branches = arrays["branches"].reshape(-1, 2)
        sizes = index["length"], index["length"] * index["labelled"], index["branches"]
        self._ends = np.cumsum(np.stack(sizes, axis=1), axis=0)  # of each document, in those three arrays
        self.rows_read = int(index["starts_row"].sum())
        self.token_ids, self.target_ids = arrays["token_ids"].astype(np.int64), arrays["target_ids"].astype(np.int64)
        self.has_chat: bool = about["has_chat"]
        self.notes = Notes({Note(Topic(topic), name): count for topic, name, count, _ in about["notes"]})
        self.first_origins: dict[Note, str] = {Note(Topic(topic), name): at for topic, name, _, at in about["notes"]}

    @property
    def lengths(self) -> np.ndarray:
        return self._index["length"]

    @property
    def targets(self) -> np.ndarray:
        return self._index["targets"]

    @property
    def checksums(self) -> np.ndarray:
        return self._index["checksum"]

    @property
    def statuses(self) -> np.ndarray:
        return self._index["status"]

    @property
    def is_branched(self) -> np.ndarray:
        return self._index["branches"] > 0

    @property
    def dropped_tokens(self) -> int:
        return int(self._index["dropped"].sum())

    @property
    def rows(self) -> int:
        """The number of the dataset's rows that the documents come from."""
        return int(self._index["starts_row"].sum())

    def with_rows(self, is_taken: np.ndarray) -> "Corpus":
        """Return the corpus of only some rows, given a flag for each. A row's documents stay together."""
        documents, part = is_taken[np.cumsum(self._index["starts_row"]) - 1], copy.copy(self)
        vars(part).update(_index=self._index[documents], _ends=self._ends[documents])
        return part

    def branches(self, number: int) -> np.ndarray:
        """Return a document's `branches`, without reading its tokens."""
        end = self._ends[number, 2]
        return self._branches[end - self._index["branches"][number] : end].astype(np.int64)

    def check(self, allowed: Container[str] = ()) -> None:
        """Refuse a dataset that has nothing to learn, or a part of conversations that the template never shows."""
        for note, count in self.notes.items():
            by_design = note.name in allowed or note.name == "earlier_reasoning"
            if note.topic == Topic.LEFT_OUT and not by_design and not self.notes[Note(Topic.RENDERED, note.name)]:
                inline = ", or write it into the content as the model should" * (note.name == "reasoning")
                raise UserError(
                    f"{self.first_origins[note]}: the chat template leaves out {PARTS[note.name]}, here and in every "
                    f"row ({count:,} in all); set a chat_template that does not{inline}, "
                    f"or train without by setting allow_left_out: {note.name}"
                )
        if not self.lengths.any():
            too_long = np.count_nonzero(self.statuses == Status.TOO_LONG)
            remarks = (f"; {note.name}: {n:,}" for note, n in self.notes.items() if note.topic == Topic.REMARK)
            raise UserError(
                f"no document of {self.source.path} has a token to learn from: {too_long:,} are too long, "
                f"and {len(self.statuses) - too_long:,} are empty or have no target{''.join(remarks)}"
            )

    def __getitem__(self, number: int) -> Document:
        length, (end, label_end, _) = self.lengths[number], self._ends[number]
        labels = self._labels[label_end - length : label_end].copy() if self._index["labelled"][number] else None
        document = Document(self._input_ids[end - length : end].copy(), labels, self.branches(number))
        if cache.checksum(document) != self.checksums[number]:
            raise UserError(
                f"the cache in {self._folder} has been damaged since this run began; run again to rebuild it"
            )
        return document


def _cached(folder: Path, found: Found) -> cache.Cached | None:
    cached = cache.read(folder)
    return cached if cached and found.is_as_stamped(cached.about["stamps"]) else None


def _build(folder: Path, found: Found, encoder: Encoder, limit: ReadLimit) -> cache.Cached:
    """Tokenize the dataset, unless another process does so first, which the lock makes this one wait for."""
    seen = _generation(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if _generation(folder) == seen and not _cached(folder, found):
            again = " again, since it has changed or its cache is damaged" * folder.exists()
            title = f"Tokenizing {found.source.path}{again}"
            with _progress(title, found) as show, cache.writing(folder, encoder.vocab_size) as writer:
                _tokenize(found, encoder, limit, writer, show)
    if not (cached := _cached(folder, found)):
        raise UserError(f"{found.source.path} changed while it was being tokenized; run again once it is complete")
    return cached


def _generation(folder: Path) -> int | None:
    """Return what tells one build from the next, so that waiting ranks need not check the new one in turn."""
    try:
        return folder.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def _tokenize(
    found: Found, encoder: Encoder, limit: ReadLimit, writer: cache.Writer, show: Callable[[int], None]
) -> None:
    seen = documents = tokens = too_long = longest = 0
    first_too_long, has_chat, notes = "", False, Notes()
    first_origins: dict[Note, str] = {}
    for origin, fitted, starts_row, is_chat, own in encoder.encode(found.records(), found.source, found.date):
        writer.add(fitted, starts_row)
        document, status, dropped = fitted
        length = len(document.input_ids)
        seen, documents, tokens, has_chat = seen + 1, documents + bool(length), tokens + length, has_chat or is_chat
        for note, count in own.items():
            if count:
                notes[note] += count
                first_origins.setdefault(note, origin)
        if status == Status.TOO_LONG:
            too_long, longest = too_long + 1, max(longest, dropped)
            first_too_long = first_too_long or f"{origin}: {dropped} tokens"
        show(tokens)
        if tokens >= limit.tokens or documents >= limit.documents:
            break
    if not seen:
        raise UserError(f"the dataset is empty: {found.source.path} holds no text")
    if too_long and encoder.overlong == "error":
        counts_both = encoder.reading.pairs and not encoder.reading.limits_each_side
        raise UserError(
            f"{first_too_long} do not fit in max_length {encoder.max_length}. That goes for {too_long:,} of {seen:,} "
            f"documents, the longest with {longest} tokens; raise max_length, or set overlong to drop or truncate"
            + ". A pair counts as its prompt and both answers" * counts_both
            + ". Earlier turns count with their reasoning, unless reasoning_turns is last" * bool(notes[BRANCHED_TURNS])
        )
    if isinstance(found, Files) and found.empty:
        note = remark("files without a row")
        notes[note], first_origins[note] = len(found.empty), found.empty[0]
    writer.about = {
        "has_chat": has_chat,
        "notes": [[note.topic.value, note.name, count, first_origins[note]] for note, count in notes.items()],
        "stamps": found.stamps,
    }


@contextlib.contextmanager
def _progress(title: str, found: Found) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    console.out(title, highlight=False)
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[tokens]:,} tokens"), TimeRemainingColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None, tokens=0)
        yield lambda tokens: bar.update(task, total=found.size, completed=found.position, tokens=tokens)
