"""Reading a file as records that know where they came from.

Text, JSON and CSV are read here and not by `datasets`, which infers one type for a whole column: it would turn the
answer "007" into 7, give each tool call the arguments of all others, and name no line in its errors.
"""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from longctx.data.notes import Note, remark
from longctx.data.rows import Record, RowReader
from longctx.data.sources.tables import arrow_batches, parquet_batches, table_records
from longctx.errors import UserError

ROW_FORMATS = {
    ".jl": "jsonl", ".jsonl": "jsonl", ".jsonlines": "jsonl", ".ndjson": "jsonl", ".json": "json",
    ".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow", ".feather": "arrow",
}  # fmt: skip
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_NOT_READ = {".7z", ".docx", ".pdf", ".pickle", ".pkl", ".tar", ".tgz", ".xls", ".xlsx", ".xz", ".zip"}
_JSON_CHUNK = 2**20
_SPACE, _SPACE_AND_COMMAS = re.compile(r"\s*"), re.compile(r"[\s,]*")
_LINES_ABOVE_A_HEADER = 20
_EMBEDDED_FILE = re.compile(r"data:[\w/+.-]+;base64,[A-Za-z0-9+/=]+")


def suffix_of(file: Path) -> str:
    """Return the file's last suffix that is not a compression's, in lower case."""
    return next((suffix for suffix in map(str.lower, reversed(file.suffixes)) if suffix not in _COMPRESSIONS), "")


def row_format(file: Path) -> str | None:
    """Return the format of rows that the file's name says, as in `a.jsonl.gz` or `a.jsonl.txt`."""
    if suffix_of(file) in _NOT_READ or suffix_of(file) in (".py", ".sh", ".js", ".md", ".md5", ".sha256", ".lock"):
        return None
    return next((ROW_FORMATS[s] for s in map(str.lower, reversed(file.suffixes)) if s in ROW_FORMATS), None)


def format_of(file: Path, given: str | None = None) -> str | None:
    """Return how to read a file. None if neither the user nor the name says, which makes it one document."""
    if suffix_of(file) == ".ipynb" and given in (None, "text"):
        return "notebook"
    if given is None and suffix_of(file) in _NOT_READ:
        raise UserError(f"{file}: {suffix_of(file)} files are not read; use text, JSON, CSV, Parquet or Arrow")
    return given or row_format(file)


def read_records(file: Path, raw: IO[bytes], form: str | None, reader: RowReader) -> Iterator[Record]:
    try:
        if form in ("parquet", "arrow"):
            yield from table_records((parquet_batches if form == "parquet" else arrow_batches)(raw), str(file), reader)
            return
        compression = _COMPRESSIONS.get(file.suffix.lower())
        stream = raw if compression is None else pa.input_stream(raw, compression)
        text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")  # so that we can name the line
        if form == "csv":
            yield from _csv(text, file, reader)
        else:
            readers = {None: _unnamed, "text": _text, "notebook": _notebook, "jsonl": _json_lines, "json": _json}
            yield from readers[form](text, file)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"cannot read {file}: {error}") from None


def _text(text: IO[str], file: Path) -> Iterator[Record]:
    yield Record(str(file), str(file), {"text": _checked(text.read(), file, 1)})


def _unnamed(text: IO[str], file: Path) -> Iterator[Record]:
    (record,) = _text(text, file)
    if re.match(r'\s*\{ ?"\w+": ?.*\}[ \t]*(\n\s*\{ ?"|\s*\Z)', record.fields["text"]):
        raise UserError(f"{file} looks like JSON Lines; name it .jsonl, or give its dataset a format: jsonl or text")
    yield record


def _notebook(text: IO[str], file: Path) -> Iterator[Record]:
    """Yield a Jupyter notebook as one document: its cells, and what they printed."""
    for record in _json(text, file):
        pieces: list[str] = []
        images = 0
        try:
            for cell in record.fields["cells"]:
                pieces.append("".join(cell.get("source", "")))
                images += len(cell.get("attachments") or ())
                for output in cell.get("outputs", ()):
                    shown = output.get("data", {})
                    has_image = any(kind.startswith("image/") for kind in shown)
                    images += has_image
                    pieces.append("" if has_image else "".join(output.get("text") or shown.get("text/plain", "")))
        except (KeyError, TypeError, AttributeError):
            raise UserError(f"{file} is not a Jupyter notebook of version 4") from None
        document, embedded = _EMBEDDED_FILE.subn("", "\n\n".join(p.strip("\n") for p in pieces if p.strip()))
        notes = (remark("images in notebooks, which are left out"),) * (images + embedded)
        yield Record(str(file), str(file), {"text": document}, notes)


def _json_lines(text: IO[str], file: Path) -> Iterator[Record]:
    started = False
    for number, line in enumerate(text, 1):
        if not started and line.lstrip().startswith("["):  # an array under the wrong name
            yield from _json(text, file, _checked(line, file, number), number)
        elif line.strip():
            started, line = True, _checked(line, file, number)
            try:  # files that were joined end to end keep their byte-order marks
                value = json.loads(line.lstrip("\ufeff"))
            except (ValueError, RecursionError) as error:
                raise _not_json(file, number, error) from None
            yield _json_record(value, file, number)


def _json(text: IO[str], file: Path, buffer: str = "", line: int = 1) -> Iterator[Record]:
    """Yield the objects of one array, or objects that follow one another, without holding the whole file."""
    decoder, at, in_array = json.JSONDecoder(), 0, False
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
        except (ValueError, RecursionError) as error:
            raise _not_json(file, line, error) from None
        yield _json_record(value, file, line)
        line, at = line + buffer.count("\n", at, end), end


def _csv(text: IO[str], file: Path, reader: RowReader) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    lines = (_checked(line, file, number) for number, line in enumerate(text, 1))
    top = list(itertools.islice(lines, _LINES_ABOVE_A_HEADER))
    filled = [number for number, line in enumerate(top) if line.strip(' \t\n,;"') and not line.startswith("sep=")]
    while not filled and (line := next(lines, None)) is not None:
        filled += [len(top)] * bool(line.strip(" \t\n,;"))
        top.append(line)
    if not filled:
        return
    first = _header_line(top, filled, file, reader)
    notes: tuple[Note, ...] = (remark("lines above a CSV's header, which are skipped"),) * filled.index(first)
    rows = csv.reader(itertools.chain(top[first:], lines), strict=True, **_dialect(top[first], file))
    number = first + 1
    try:
        names = next(rows)
        if twice := [name for name, count in Counter(names).items() if count > 1 and reader.reads(name)]:
            raise UserError(f"{file}, line {number}: two columns are named {twice[0]!r}")
        while (number := first + 1 + rows.line_num) and (cells := next(rows, None)) is not None:
            if not "".join(cells).strip():
                continue
            if len(names) > 1 and [cell.lstrip("\ufeff") for cell in cells] == names:  # of files joined end to end
                notes += (remark("lines that repeat a CSV's header, which are skipped"),)
                continue
            if any(names[len(cells) :]) or any(cells[len(names) :]):
                raise UserError(
                    f"{file}, line {number}: {len(cells)} cells under {len(names)} column names; "
                    f"a cell that holds {rows.dialect.delimiter!r} or a line break needs quotes"
                )
            yield Record(str(file), f"{file}, line {number}", dict(zip(names, cells, strict=False)), notes)
            notes = ()
    except csv.Error as error:
        raise UserError(f"{file}, line {number}: not valid CSV: {error}") from None


def _header_line(top: list[str], filled: list[int], file: Path, reader: RowReader) -> int:
    """Return the number of the first line that names a kind's columns, if all above it look like a title."""
    widest = 0
    for number in filled:
        names = [name for name in next(csv.reader([top[number]], **_dialect(top[number], file))) if name.strip()]
        kind = reader.kind_of(names)
        # One cell that says "text" may be a value under a header that we do not know.
        if kind and (" and " in kind or widest < max(len(names), 2)):
            return number
        widest = max(widest, len(names))
    return filled[0]


def _dialect(header: str, file: Path) -> dict[str, Any]:
    is_tsv = ".tsv" in file.name.lower()
    delimiter = "\t" if is_tsv and "\t" in header else max("\t,;|" if is_tsv else ",;\t|", key=header.count)
    spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0  # else a cell's first space is its own
    return {"delimiter": delimiter, "skipinitialspace": spaced}


def _checked(text: str, file: Path, first_line: int) -> str:
    if "\0" in text:
        raise UserError(f"{file} holds NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise UserError(f"{file}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    return text


def _json_record(value: Any, file: Path, line: int) -> Record:
    if not isinstance(value, dict):
        raise UserError(f'{file}, line {line}: each row must be a JSON object, such as {{"text": "..."}}')
    return Record(str(file), f"{file}, line {line}", value)


def _not_json(file: Path, line: int, error: ValueError | RecursionError) -> UserError:
    if isinstance(error, json.JSONDecodeError) and error.doc.startswith(("```", "//", "#"), error.pos):
        return UserError(f"{file}, line {line}: not valid JSON, which has no comments or Markdown fences")
    if isinstance(error, json.JSONDecodeError):
        return UserError(f"{file}, line {line}: not valid JSON at column {error.colno}: {error.msg}")
    fault = "is nested too deeply" if isinstance(error, RecursionError) else "holds a number with too many digits"
    return UserError(f"{file}, line {line}: the row {fault}")
