"""Reading Arrow's tables as records: Parquet and Arrow files, and datasets on the Hub."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from longctx.data.rows import Record, RowReader
from longctx.data.rows.types import UNREAD
from longctx.errors import UserError

ROWS_AT_ONCE = 32  # a row may be a whole book


def parquet_batches(raw: IO[bytes]) -> Iterator[pa.RecordBatch]:
    return pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False).iter_batches(ROWS_AT_ONCE)


def arrow_batches(raw: IO[bytes]) -> Iterator[pa.RecordBatch]:
    """Yield the batches of Arrow's stream format, which `datasets` writes, or of its file format."""
    is_file = raw.read(6) == b"ARROW1"
    raw.seek(0)
    if not is_file:
        return iter(pa.ipc.open_stream(raw))
    reader = pa.ipc.open_file(raw)
    return map(reader.get_batch, range(reader.num_record_batches))


def table_records(batches: Iterable[pa.RecordBatch | pa.Table], name: str, reader: RowReader) -> Iterator[Record]:
    numbers = itertools.count(1)
    for batch in batches:
        unread = dict.fromkeys(batch.column_names, UNREAD)
        converters = {field.name: _converter(field.type) for field in batch.schema if reader.reads(field.name)}
        for first in range(0, len(batch), ROWS_AT_ONCE):
            some = batch.slice(first, ROWS_AT_ONCE)
            for row in some.select(list(converters)).to_pylist() or [{}] * len(some):
                origin = f"{name}, row {next(numbers)}"
                try:
                    cells = {column: converters[column](cell) for column, cell in row.items()}
                except (ValueError, RecursionError) as error:
                    raise UserError(f"{origin}: a cell of the type Json cannot be read: {str(error)[:100]}") from None
                yield Record(name, origin, unread | cells)


def _converter(kind: pa.DataType) -> Callable[[Any], Any]:
    """Return a function that makes of a cell of this type what the same row in JSON would hold."""
    convert: Callable[[Any], Any]
    if getattr(kind, "extension_name", None) == "arrow.json":  # the `Json` feature of datasets
        convert = json.loads
    elif pa.types.is_struct(kind):
        # A table gives every message the keys of all the others, as nulls, and chat templates would print those.
        fields = {field.name: _converter(field.type) for field in kind}
        convert = lambda cell: {key: fields[key](item) for key, item in cell.items() if item is not None}  # noqa: E731
    elif pa.types.is_map(kind):
        of_item = _converter(kind.item_type)
        convert = lambda cell: {str(key): of_item(item) for key, item in cell}  # noqa: E731
    elif pa.types.is_nested(kind) and hasattr(kind, "value_type") and _converter(kind.value_type) is not _unchanged:
        of_item = _converter(kind.value_type)
        convert = lambda cell: [of_item(item) for item in cell]  # noqa: E731
    else:
        return _unchanged
    return lambda cell: None if cell is None else convert(cell)


def _unchanged(cell: Any) -> Any:
    return cell
