"""A dataset that a Python program has passed as an object of the `datasets` library."""

import datetime
import functools
import hashlib
import itertools
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import datasets
import pyarrow as pa

from longctx.config import LoadedSource
from longctx.data import cache
from longctx.data.rows import Record, RowReader
from longctx.data.rows.types import UNREAD
from longctx.data.sources.files import Stamp
from longctx.data.sources.tables import ROWS_AT_ONCE, table_records
from longctx.errors import UserError

# For templates that print today's date. An object has no date of its own, and a resumed run needs the same tokens.
LOADED_DATE = datetime.datetime(2024, 7, 26)


class Loaded:
    """A `Dataset`'s tokens are cached by its contents. Its fingerprint would not do: that can be stale, or random.

    An `IterableDataset`, or a dataset with a transform, is computed as it is read, and may never end. Its tokens are
    therefore kept in a `scratch` folder, for as long as this object lives.
    """

    def __init__(self, source: LoadedSource) -> None:
        if named := [key for key in ("subset", "split", "revision", "format") if getattr(source, key)]:
            raise UserError(f"{source.path} is already loaded, and takes no {named[0]}")
        self.source, self._rows = source, source.rows
        self._is_table = isinstance(self._rows, datasets.Dataset) and self._rows.format["type"] != "custom"
        self.date, self.position = LOADED_DATE, 0
        self.size: int | None = len(self._rows) if isinstance(self._rows, datasets.Dataset) else None
        self.stamps: list[Stamp] = []

    @functools.cached_property
    def version(self) -> str | None:
        """A hash of a table's column names, and of all the cells that can matter."""
        if not self._is_table:
            return None
        digest, reader = hashlib.sha256(), RowReader(self.source)
        for table in self._tables():
            digest.update(ascii(table.column_names).encode())
            read = table.select([name for name in table.column_names if reader.reads(name)])
            digest.update(read.schema.remove_metadata().serialize())
            for batch in read.combine_chunks().to_batches():
                digest.update(batch.serialize())
        return digest.hexdigest()

    @functools.cached_property
    def scratch(self) -> str | None:
        if self._is_table:
            return None
        cache.root().mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(".scratch", dir=cache.root())
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def records(self) -> Iterator[Record]:
        name, reader = self.source.path, RowReader(self.source)
        records = table_records(self._tables(), name, reader) if self._is_table else self._computed_records(reader)
        for self.position, record in enumerate(records, 1):
            yield record

    def is_as_stamped(self, stamps: Sequence[Stamp]) -> bool:
        return True  # `version` is of the contents

    def _tables(self) -> Iterator[pa.Table]:
        """Yield the rows in their order, with the columns that the dataset's format shows."""
        shown = self._rows.format
        columns = None if shown["output_all_columns"] else shown["columns"]
        return self._rows.with_format("arrow", columns=columns).iter(ROWS_AT_ONCE)  # which decodes no images

    def _computed_records(self, reader: RowReader) -> Iterator[Record]:
        name = self.source.path
        for number, row in zip(itertools.count(1), self._rows):
            cells = {column: _as_json(cell) if reader.reads(column) else UNREAD for column, cell in row.items()}
            yield Record(name, f"{name}, row {number}", cells)


def _as_json(cell: Any) -> Any:
    """Return a cell as a file would hold it: with lists for arrays, and without the nulls that a table adds."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, dict):
        return {key: _as_json(item) for key, item in cell.items() if item is not None}
    return [_as_json(item) for item in cell] if isinstance(cell, list | tuple) else cell
