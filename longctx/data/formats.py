"""Reading a file as records that know where they came from, without holding the file in memory."""

import csv
import io
import itertools
import json
import re
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from longctx.config import UserError

_FORMATS = {
    ".jl": "jsonl", ".jsonl": "jsonl", ".jsonlines": "jsonl", ".ndjson": "jsonl", ".json": "json",
    ".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow", ".feather": "arrow",
}  # fmt: skip
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_NOT_READ = {".7z", ".docx", ".pdf", ".pickle", ".pkl", ".tar", ".tgz", ".xls", ".xlsx", ".xz", ".zip"}
_ROWS_AT_ONCE = 32  # a row may be a whole book
_JSON_CHUNK = 2**20
_SPACE, _SPACE_AND_COMMAS = re.compile(r"\s*"), re.compile(r"[\s,]*")


class Record(NamedTuple):
    origin: str
    fields: dict[str, Any]


def format_of(file: Path) -> str | None:
    """None if the name says nothing, which makes the file one document."""
    suffixes = [suffix.lower() for suffix in reversed(file.suffixes)]
    if (last := next((suffix for suffix in suffixes if suffix not in _COMPRESSIONS), None)) in _NOT_READ:
        raise UserError(f"{file}: {last} files are not read; use text, JSON, CSV, Parquet or Arrow")
    return next((_FORMATS[suffix] for suffix in suffixes if suffix in _FORMATS), None)


def read_records(file: Path, raw: IO[bytes], form: str | None, wanted: Container[str]) -> Iterator[Record]:
    """`wanted` names the columns that are worth converting, in lower case."""
    try:
        if form in ("parquet", "arrow"):
            yield from _table(_parquet(raw) if form == "parquet" else _arrow(raw), str(file), wanted)
            return
        compression = _COMPRESSIONS.get(file.suffix.lower())
        stream = raw if compression is None else pa.input_stream(raw, compression)
        text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")  # so that we can name the line
        readers: dict[str | None, Any] = {
            None: _unnamed,
            "text": _text,
            "jsonl": _json_lines,
            "json": _json,
            "csv": _csv,
        }
        yield from readers[form](text, file)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"cannot read {file}: {error}") from None


def table_record(origin: str, row: dict[str, Any]) -> Record:
    return Record(origin, {name: _without_nulls(cell) for name, cell in row.items()})


def _table(batches: Iterable[Any], name: str, wanted: Container[str]) -> Iterator[Record]:
    numbers = itertools.count(1)
    for batch in batches:
        unread = dict.fromkeys(batch.column_names, ...)
        batch = batch.select([column for column in unread if column.strip().lower() in wanted])
        for first in range(0, len(batch), _ROWS_AT_ONCE):
            for row in batch.slice(first, _ROWS_AT_ONCE).to_pylist():
                yield table_record(f"{name}, row {next(numbers)}", unread | row)


def _without_nulls(value: Any) -> Any:
    """A table gives every message the keys of all the others, as nulls, and chat templates would print those."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


def _parquet(raw: IO[bytes]) -> Iterator[Any]:
    return pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False).iter_batches(_ROWS_AT_ONCE)


def _arrow(raw: IO[bytes]) -> Iterator[Any]:
    """`datasets` writes Arrow's stream format, and most other programs its file format."""
    is_file = raw.read(6) == b"ARROW1"
    raw.seek(0)
    if not is_file:
        return iter(pa.ipc.open_stream(raw))
    reader = pa.ipc.open_file(raw)
    return map(reader.get_batch, range(reader.num_record_batches))


def _text(text: IO[str], file: Path) -> Iterator[Record]:
    yield Record(str(file), {"text": _checked(text.read(), file, 1)})


def _unnamed(text: IO[str], file: Path) -> Iterator[Record]:
    (record,) = _text(text, file)
    if re.match(r'\s*\{ ?"\w+": ?.*\}[ \t]*(\n\s*\{ ?"|\s*\Z)', record.fields["text"]):
        raise UserError(f"{file} looks like JSON Lines; name it .jsonl, or give its dataset a format: jsonl or text")
    yield record


def _json_lines(text: IO[str], file: Path) -> Iterator[Record]:
    for number, line in enumerate(text, 1):
        if number == 1 and line.startswith("["):  # an array under the wrong name
            yield from _json(text, file, _checked(line, file, 1))
        elif line.strip():
            try:  # files that were joined end to end keep their byte-order marks
                value = json.loads(_checked(line, file, number).lstrip("\ufeff"))
            except json.JSONDecodeError as error:
                raise _not_json(file, number, error) from None
            yield _json_record(value, f"{file}, line {number}")


def _json(text: IO[str], file: Path, buffer: str = "") -> Iterator[Record]:
    """One array of objects, or objects one after another."""
    decoder, at, line, in_array = json.JSONDecoder(), 0, 1, False
    while True:
        start = (_SPACE_AND_COMMAS if in_array else _SPACE).match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = decoder.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            cut_short = error.msg.startswith("Unterminated string") or error.pos > len(buffer) - 16
            if cut_short and (more := text.read(max(_JSON_CHUNK, len(buffer) - at))):
                buffer, at = _checked(buffer[at:] + more, file, line), 0
                continue
            if at == len(buffer) and not in_array:
                return
            raise _not_json(file, line + buffer.count("\n", at, error.pos), error) from None
        yield _json_record(value, f"{file}, line {line}")
        line, at = line + buffer.count("\n", at, end), end


def _csv(text: IO[str], file: Path) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    lines, first = (_checked(line, file, number) for number, line in enumerate(text, 1)), 1
    for header in lines:
        if header.strip(" \t\n,;") and not header.startswith("sep="):  # Excel's own hint
            break
        first += 1
    else:
        return
    delimiter = "\t" if ".tsv" in file.name.lower() else max(",;\t|", key=header.count)
    spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0  # else a cell's first space is its own
    reader = csv.reader(itertools.chain([header], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    number = first
    try:
        names = next(reader)
        while (number := first + reader.line_num) and (cells := next(reader, None)) is not None:
            if not "".join(cells).strip():
                continue
            if len(cells) != len(names) and (len(cells) < len(names) or any(cells[len(names) :])):
                raise UserError(
                    f"{file}, line {number}: {len(cells)} cells under {len(names)} column names; "
                    f"a cell that holds {delimiter!r} or a line break needs quotes"
                )
            yield Record(f"{file}, line {number}", dict(zip(names, cells, strict=False)))
    except csv.Error as error:
        raise UserError(f"{file}, line {number}: not valid CSV: {error}") from None


def _checked(text: str, file: Path, first_line: int) -> str:
    if "\0" in text:
        raise UserError(f"{file} holds NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise UserError(f"{file}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    return text


def _json_record(value: Any, origin: str) -> Record:
    if not isinstance(value, dict):
        raise UserError(f'{origin}: each row must be a JSON object, such as {{"text": "..."}}')
    return Record(origin, value)


def _not_json(file: Path, line: int, error: json.JSONDecodeError) -> UserError:
    return UserError(f"{file}, line {line}: not valid JSON at column {error.colno}: {error.msg}")
