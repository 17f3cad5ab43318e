"""Finding a dataset's files, and reading them as records that know where they came from."""

import glob
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from longctx.config import UserError

STDLIB = "stdlib:"
_JSON_LINES = {".jl", ".jsonl", ".jsonlines", ".ndjson"}
# Some of these would decode as text, and then be learned as one long document of markup.
_NOT_READ = {".arrow", ".bz2", ".csv", ".gz", ".json", ".parquet", ".tsv", ".xz", ".zip", ".zst"}


class Record(NamedTuple):
    origin: str
    fields: dict[str, Any]


def find_files(sources: list[str]) -> list[Path]:
    """Each source is a file, a folder, a pattern, or `stdlib:` and a pattern in Python's standard library."""
    if not any(sources):
        raise UserError("dataset is not set; give it in the recipe or as --dataset")
    files: dict[Path, Path] = {}  # by real path, so that none counts twice
    for source in sources:
        path = Path(source).expanduser()
        if source.startswith(STDLIB):
            path = Path(glob.escape(sysconfig.get_path("stdlib")), source.removeprefix(STDLIB))
        matches = [path] if source and path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
        found = [file for match in matches if source for file in _visible_files(match)]
        if not found:
            raise UserError(f"dataset {source!r} " + ("holds no files" if path.is_dir() else "does not exist"))
        files |= {file.resolve(): file for file in found}
    for file in files.values():
        if file.suffix.lower() in _NOT_READ:
            raise UserError(f"{file}: {file.suffix} files are not supported; use text files or JSON Lines (.jsonl)")
    return list(files.values())


def read_records(file: Path) -> Iterator[Record]:
    """A text file is one record, and so is each line of JSON Lines."""
    try:
        with file.open(encoding="utf-8-sig") as lines:
            if _JSON_LINES.isdisjoint(suffix.lower() for suffix in file.suffixes):
                yield Record(str(file), {"text": _without_nul(lines.read(), file)})
                return
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield _json_record(_without_nul(line, file), f"{file}, line {number}")
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text; save it as UTF-8") from None


def _visible_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    children = (child for child in sorted(path.iterdir()) if not child.name.startswith((".", "__pycache__")))
    return [file for child in children for file in _visible_files(child)]


def _without_nul(text: str, file: Path) -> str:
    if "\0" in text:
        raise UserError(f"{file} holds NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    return text


def _json_record(line: str, origin: str) -> Record:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{origin}: not valid JSON at column {error.pos + 1}: {error.msg}") from None
    if not isinstance(fields, dict):
        raise UserError(f'{origin}: each line must be a JSON object, such as {{"text": "..."}}')
    return Record(origin, fields)
