"""Finding a dataset: as files on this machine, or on the Hub."""

import dataclasses
import datetime
import glob
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import datasets

from longctx.config import Recipe, Source, UserError, as_list, blaming
from longctx.data.formats import Record, format_of, read_records, table_record
from longctx.data.rows import columns_to_read

STDLIB = "stdlib:"
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.(md|rst|txt))?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_BESIDE_SAVED_DATA = re.compile(r"state\.json|cache-\w+\.arrow")  # `map` leaves its results there
_HELD_OUT = {"dev", "eval", "test", "val", "valid", "validation"}
_HUB_NAME = re.compile(r"\w[\w-]*(/\w[\w.-]*)?")


class Files:
    def __init__(self, source: Source, files: list[Path]) -> None:
        self.source = source
        self._files = {file: source.format or format_of(file) for file in files}
        stats = [file.stat() for file in files]
        self.version = [(str(f.resolve()), s.st_size, s.st_mtime_ns) for f, s in zip(files, stats, strict=True)]
        self.size: int | None = sum(stat.st_size for stat in stats)
        self.date = datetime.datetime.fromtimestamp(max(stat.st_mtime for stat in stats))
        self.position = 0  # how much of `size` has been read

    def records(self) -> Iterator[Record]:
        wanted, done = columns_to_read(self.source.columns), 0
        for file, form in self._files.items():
            with file.open("rb") as raw:
                for record in read_records(file, raw, form, wanted):
                    self.position = done + raw.tell()
                    yield record
            done += file.stat().st_size


class Hub:
    def __init__(self, source: Source, streaming: bool, key: str) -> None:
        self.source, self._name = source, f"{key} {source.path!r}"
        with blaming(f"{self._name} does not exist here, and the Hub does not give it to us"):
            builder = datasets.load_dataset_builder(source.path, source.subset)
        if source.split is None and key != "dataset":
            raise UserError(f"{self._name} needs a split, as in {{path: {source.path}, split: test}}")
        split = source.split or "train"
        self.version = builder.cache_dir  # it holds the dataset's commit
        with blaming(f"cannot load {self._name}"):
            if not streaming:
                builder.download_and_prepare()
            self._rows = builder.as_streaming_dataset(split) if streaming else builder.as_dataset(split)
        self.size = None if streaming else len(self._rows)
        self.date = datetime.datetime.now()
        self.position = 0

    def records(self) -> Iterator[Record]:
        wanted, rows = columns_to_read(self.source.columns), self._rows
        unread = dict.fromkeys(rows.column_names or (), ...)
        if read := [name for name in unread if name.strip().lower() in wanted]:
            rows = rows.select_columns(read)  # images and audio would be decoded
        with blaming(f"cannot read {self._name}"):
            for self.position, row in enumerate(rows, 1):
                yield table_record(f"{self.source.path}, row {self.position}", unread | row)


def find_sources(recipe: Recipe, key: str = "dataset") -> list[Files | Hub]:
    entries = as_list(getattr(recipe, key))
    if not any(entries):
        raise UserError(f"{key} is not set; give it in the recipe or as --{key}")
    found: list[Files | Hub] = []
    taken: set[tuple[Path, str]] = set()
    for entry in entries:
        source = Source(path=entry) if isinstance(entry, str) else entry
        source = dataclasses.replace(source, columns=source.columns or recipe.columns)
        if _is_hub_name(source.path):
            found.append(Hub(source, recipe.streaming, key))
            continue
        # Patterns may overlap, and no file is to count twice.
        reading = repr((source.columns, source.format, source.max_tokens))
        files = {(file.resolve(), reading): file for file in find_files(source, key)}
        if new := [file for identity, file in files.items() if identity not in taken or source.weight]:
            found.append(Files(source, new))
        taken.update(files)
    return found


def find_files(source: Source, key: str = "dataset") -> list[Path]:
    """The path is a file, a folder, a pattern, or `stdlib:` and a pattern in Python's standard library."""
    name, path = f"{key} {source.path!r}", Path(source.path).expanduser()
    if source.path.startswith(STDLIB):
        path = Path(glob.escape(sysconfig.get_path("stdlib")), source.path.removeprefix(STDLIB))
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
    files = list(dict.fromkeys(file for match in matches for file in _visible_files(match)))
    if not files:
        raise UserError(f"{name} " + ("holds no files" if path.is_dir() else "does not exist"))
    if path.is_dir():
        return _chosen(files, path, source, name)
    if source.split or source.subset:
        raise UserError(f"{name}: only a folder or a dataset on the Hub has splits and subsets")
    return files


def _chosen(files: list[Path], folder: Path, source: Source, name: str) -> list[Path]:
    def named(word: str, among: list[Path], by_name: list[Path] | None = None) -> list[Path]:
        """Those in a folder of that name, as in `train/a.txt`; if none is, those like `wiki-train-0.parquet`."""
        inside = [file for file in among if word.lower() in map(str.lower, file.relative_to(folder).parts[:-1])]
        pattern = re.compile(rf"(?<![a-z]){re.escape(word)}(?![a-z])", re.IGNORECASE)
        return inside or [file for file in (among if by_name is None else by_name) if pattern.search(file.name)]

    if source.format != "text" and any(source.format or format_of(file) for file in files):
        files = [file for file in files if not _is_about_the_data(file)]
    for word in filter(None, (source.subset, source.split)):
        if not (files := named(word, files)):
            raise UserError(f"{name} has no folder or file named for {word}")
    if source.split is None and source.format != "text":
        data = [file for file in files if format_of(file) or ".txt" in map(str.lower, file.suffixes)]
        # A book's title may hold any word.
        tables = [file for file in data if format_of(file) or file.name.lower().split(".")[0] in {"train", *_HELD_OUT}]
        training = set(named("train", data, tables))
        held_out = [file for word in sorted(_HELD_OUT) for file in named(word, data, tables) if file not in training]
        if training and held_out:
            raise UserError(
                f"{name} holds several splits, such as {held_out[0].relative_to(folder)}; "
                f"choose one, as in {{path: {source.path}, split: train}}"
            )
    return files


def _is_about_the_data(file: Path) -> bool:
    saved_to_disk = _BESIDE_SAVED_DATA.fullmatch(file.name) and file.with_name("dataset_info.json").exists()
    return bool(saved_to_disk or _ABOUT_THE_DATA.fullmatch(file.name))


def _is_hub_name(name: str) -> bool:
    path = Path(name)
    if path.exists() or not _HUB_NAME.fullmatch(name):
        return False
    return not Path(path.parts[0]).exists() and path.suffix.lower() != ".txt" and format_of(path) is None


def _visible_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    children = (child for child in sorted(path.iterdir()) if not child.name.startswith((".", "__pycache__")))
    return [file for child in children for file in _visible_files(child)]
