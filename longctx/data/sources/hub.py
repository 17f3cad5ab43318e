"""A dataset on the Hugging Face Hub, held to one commit.

The Hub is asked only which commit a name means, and for rows that are not tokenized yet. Its last answer is kept, so
that a dataset whose tokens are cached needs no network.
"""

import contextlib
import datetime
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import datasets
import filelock
from datasets.exceptions import DatasetNotFoundError

from longctx import atomic
from longctx.config import Source
from longctx.data import cache
from longctx.data.rows import Record, RowReader
from longctx.data.sources.files import Stamp
from longctx.data.sources.tables import ROWS_AT_ONCE, table_records
from longctx.errors import UserError, as_user_error
from longctx_kernels.runtime import say_once

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SLICE = re.compile(r"([\w.]+)(?:\[(-?[\d_]+%?)?:(-?[\d_]+%?)?\])?(?:\(\w+\))?")


class Pin(TypedDict):
    commit: str
    subset: str  # which the recipe need not name
    date: str  # on which the commit was first seen; chat templates that print today's date get it


Pins = Mapping[str, Pin]  # by `Hub.name`


class Hub:
    """`key` is the recipe's key that names the dataset, and `pins` are those of the run that is being resumed."""

    def __init__(self, source: Source, streaming: bool, key: str, pins: Pins | None = None) -> None:
        self.source, self._streaming, self._label = source, streaming, f"{key} {source.path!r}"
        self.name = source.path + "".join(
            f"{mark}{part}" for mark, part in ((":", source.subset), ("@", source.revision)) if part
        )
        self._builder: datasets.DatasetBuilder | None = None
        self.pin = (pins or {}).get(self.name) or self._resolve()
        if source.split is None and key != "dataset":
            raise UserError(f"{self._label} needs a split, as in {{path: {source.path}, split: test}}")
        self.split = source.split or "train"
        self.version = [source.path, self.pin["commit"], self.pin["date"]]
        self.date = datetime.datetime.fromisoformat(self.pin["date"])
        self.size: int | None = None
        self.position = 0
        self.stamps: list[Stamp] = []

    def records(self) -> Iterator[Record]:
        rows = self._rows(self.split)
        self.size = None if self._streaming else len(rows)
        with as_user_error(f"cannot read {self._label}"):
            batches = rows.with_format("arrow").iter(ROWS_AT_ONCE)  # which decodes no images
            for record in table_records(batches, self.source.path, RowReader(self.source)):
                self.position += 1
                yield record

    def is_as_stamped(self, stamps: Sequence[Stamp]) -> bool:
        return True  # a commit never changes

    def overlaps(self, other: "Hub") -> bool:
        """Return whether the two share rows, as `train` and `train[:100]` do."""
        if (self.source.path, self.pin["subset"]) != (other.source.path, other.pin["subset"]):
            return False
        for one in map(_SLICE.fullmatch, self.split.replace(" ", "").split("+")):
            for two in map(_SLICE.fullmatch, other.split.replace(" ", "").split("+")):
                if one and two and "all" in (one[1], two[1]):
                    return True
                if not one or not two or one[1] != two[1]:
                    continue
                if self._streaming or not any(one.groups()[1:]) or not any(two.groups()[1:]):  # a stream has no slices
                    return True
                first, second = (_rows_of(part, self._size_of(one[1])) for part in (one, two))
                if max(first.start, second.start) < min(first.stop, second.stop):
                    return True
        return False

    def _size_of(self, split: str) -> int:
        """Return the number of rows in a split, which is kept so that it is known offline."""
        file = _kept(f"{self.name} {self.pin['commit']} {split}")
        with contextlib.suppress(OSError, ValueError):
            return int(file.read_bytes())
        size = len(self._rows(split))
        with _locked(file):
            atomic.write(file, str(size).encode())
        return size

    def _resolve(self) -> Pin:
        """Return the commit that the name means now or, if the Hub does not answer, the one that it last meant."""
        file = _kept(self.name)
        known, revision = _read_pin(file), self.source.revision
        if known and known["commit"] == revision:
            return known
        try:
            builder = self._load_builder(revision)
        except UserError as error:
            if not known or isinstance(error.__cause__, DatasetNotFoundError):  # that is the Hub's own answer
                raise
            builder = None
        if builder is None or (known and _is_from_the_librarys_cache(builder)):
            assert known
            say_once(f"the Hub cannot be reached, so {self._label} is taken at {known['commit'][:12]}, as last time")
            return known
        if revision and builder.hash != revision and _is_from_the_librarys_cache(builder):
            raise UserError(f"the Hub cannot be reached to look up revision {revision} of {self._label}")
        self._builder = builder
        if known and known["commit"] == builder.hash:
            return known
        with _locked(file):  # all ranks must get one date
            if not (known := _read_pin(file)) or known["commit"] != builder.hash:
                now = datetime.datetime.now().isoformat(timespec="seconds")
                known = Pin(commit=str(builder.hash), subset=builder.config.name, date=now)
                atomic.write(file, json.dumps(known).encode())
        return known

    def _load_builder(self, revision: str | None) -> datasets.DatasetBuilder:
        options = {"revision": revision} if revision else {}
        with as_user_error(f"{self._label} does not exist here, and the Hub does not give it to us"):
            return datasets.load_dataset_builder(self.source.path, self.source.subset, **options)

    def _rows(self, split: str) -> datasets.Dataset | datasets.IterableDataset:
        commit = self.pin["commit"]
        if self._builder is None:
            self._builder = self._load_builder(commit if _COMMIT.fullmatch(commit) else self.source.revision)
        if self._builder.hash != commit:  # offline, the library takes whatever it has
            raise UserError(f"{self._label} is not cached at {commit[:12]}, and the Hub does not give it to us")
        with as_user_error(f"cannot load {self._label}"):
            if self._streaming:
                return self._builder.as_streaming_dataset(split)
            self._builder.download_and_prepare()
            return self._builder.as_dataset(split)


def _is_from_the_librarys_cache(builder: datasets.DatasetBuilder) -> bool:
    """Return whether `datasets` has fallen back on its newest copy, which may be of any revision."""
    return type(builder).__name__ == "Cache"


def _kept(question: str) -> Path:
    """Return the file that keeps the Hub's last answer to a question."""
    return cache.root() / "hub" / f"{hashlib.sha256(question.encode()).hexdigest()[:32]}.json"


def _locked(file: Path) -> filelock.BaseFileLock:
    file.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(file.with_suffix(".lock"))


def _read_pin(file: Path) -> Pin | None:
    try:
        stored = json.loads(file.read_bytes())
        datetime.datetime.fromisoformat(stored["date"])
        return Pin(commit=stored["commit"], subset=stored["subset"], date=stored["date"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _rows_of(part: re.Match[str], size: int) -> range:
    start, end = (
        None if not edge else round(int(edge[:-1]) * size / 100) if edge.endswith("%") else int(edge)
        for edge in part.groups()[1:]
    )
    return range(size)[start:end]
