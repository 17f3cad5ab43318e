"""From a recipe's `dataset` and `eval_dataset` to the files and Hub datasets that they mean, kept apart."""

import dataclasses
import glob
import itertools
import re
import sysconfig
from collections.abc import Container
from pathlib import Path

from longctx.config import LoadedSource, Recipe, Source, as_list
from longctx.data.sources import folders, splits
from longctx.data.sources.files import Files
from longctx.data.sources.formats import format_of
from longctx.data.sources.hub import Hub, Pins
from longctx.data.sources.loaded import Loaded
from longctx.errors import UserError
from longctx_kernels.runtime import say_once

Found = Files | Hub | Loaded

STDLIB = "stdlib:"
_HUB_NAME = re.compile(r"\w[\w-]*(/\w[\w.-]*)?")
_FileId = tuple[int, int] | Path  # the same under any name or link


def find_sources(recipe: Recipe, key: str = "dataset", pins: Pins | None = None) -> list[Found]:
    """Return the datasets that the recipe's key names. `pins` hold the Hub's to the commits of a resumed run."""
    if not any(as_list(getattr(recipe, key))):
        raise UserError(f"{key} is not set; give it in the recipe or as --{key}")
    held_out: list[Source] = []
    if key == "dataset" and _are_the_same(recipe.dataset, recipe.eval_dataset):
        say_once("eval_dataset is dataset itself, so nothing is held out, and eval_loss is the loss on training data")
    elif key == "dataset" and recipe.eval_dataset:
        held_out = [source for source in _sources(recipe, "eval_dataset") if not isinstance(source, LoadedSource)]
    local = (source for source in held_out if not _is_hub_name(source.path))
    held_out_files = {_identity(file) for source in local for file in find_files(source, "eval_dataset")}

    found: list[Found] = []
    taken: set[tuple[_FileId, str]] = set()
    unsplit: list[Path] = []
    for source in _sources(recipe, key):
        if isinstance(source, LoadedSource):
            found.append(Loaded(source))
            continue
        if _is_hub_name(source.path):
            found.append(hub := Hub(source, recipe.streaming, key, pins))
            same_name = (Hub(other, False, "eval_dataset", pins) for other in held_out if other.path == source.path)
            if other := next(filter(hub.overlaps, same_name), None):
                raise UserError(
                    f"dataset {source.path!r} would train on held-out rows: its split {hub.split} overlaps "
                    f"eval_dataset's {other.split}; give splits that do not, such as train[:99%] and train[99%:]"
                )
            continue
        skipped: folders.Skipped = {}
        files = find_files(source, key, skipped, held_out_files)
        unsplit += files * (source.split is None and source.format != "text")
        reading = repr((source.columns, source.select_columns, source.format, source.max_tokens, source.row_share))
        own = {(_identity(file), reading): file for file in reversed(files)}  # no file is to count twice
        skipped |= {file: "the same file as another" for file in files if own[_identity(file), reading] != file}
        new = {file for identity, file in own.items() if identity not in taken or source.weight}
        if new:
            found.append(Files(source, [file for file in files if file in new], skipped))
        taken.update(own)
    if key == "dataset" and not taken and not found:
        raise UserError("all of dataset's files are held out by eval_dataset")
    # A shell turns `--dataset data/*.jsonl` into a list of files.
    if len(found) > 1 and (file := splits.held_out_among(unsplit, needs_training=True)):
        raise UserError(
            f"{key} holds several splits, such as {file}; leave that out, or if you do mean it, "
            f"say so with {{path: {file}, split: ITS_NAME}}"
        )
    return found


def find_files(
    source: Source, key: str = "dataset", skipped: folders.Skipped | None = None, held_out: Container[_FileId] = ()
) -> list[Path]:
    """Return the files of a file, a folder, a pattern, or `stdlib:` and a pattern in Python's standard library.

    Paths that are passed over go into `skipped`, with the reason. Only `held_out` can leave no file.
    """
    name, path, skipped = f"{key} {source.path!r}", Path(source.path).expanduser(), {} if skipped is None else skipped
    if source.revision:
        raise UserError(f"{name}: only a dataset on the Hub has a revision")
    if source.path.startswith(STDLIB):
        path = Path(glob.escape(sysconfig.get_path("stdlib")), source.path.removeprefix(STDLIB))
    if path.is_dir():
        root, files = path, folders.data_among(list(folders.files_in(path, skipped)), source, skipped)
    elif path.exists():
        root, files = Path(*path.parts[:-2]), [path]
    else:
        root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts[:-1]))
        files = folders.files_among(map(Path, sorted(glob.glob(str(path), recursive=True))), root, skipped)
        if not Path(path.name).suffix:  # `data/*` says no more of the files than `data` does
            files = folders.data_among(files, source, skipped)
    if not files:
        examples = "".join(f"; {file.name} is {reason}" for file, reason in itertools.islice(skipped.items(), 3))
        raise UserError(
            f"{name} " + (f"holds no files of data{examples}" if path.is_dir() or skipped else "does not exist")
        )

    for word in filter(None, (source.subset, source.split)):
        if not (chosen := splits.named(word, files, root)):
            raise UserError(f"{name} has no folder or file named for {word}")
        skipped.update(dict.fromkeys(sorted(set(files) - set(chosen)), f"not named for {word}"))
        files = chosen
    skipped.update({file: "held out by eval_dataset" for file in files if _identity(file) in held_out})
    files = [file for file in files if _identity(file) not in held_out]
    has_rows = source.format not in (None, "text")
    needs_training = key != "dataset" or source.format == "text"
    if source.split is None and (file := splits.held_out_among(files, has_rows, needs_training)):
        raise UserError(
            f"{name} holds several splits, such as {file.relative_to(root)}; choose one, as in "
            f"{{path: {source.path}, split: train}}, or give the held-out files as eval_dataset, or list the others"
        )
    return files


def _sources(recipe: Recipe, key: str) -> list[Source]:
    sources = (Source(path=entry) if isinstance(entry, str) else entry for entry in as_list(getattr(recipe, key)))
    return [
        dataclasses.replace(
            source,
            columns=source.columns or recipe.columns,
            ignore_columns=source.ignore_columns or recipe.ignore_columns,
        )
        for source in sources
    ]


def _are_the_same(one: object, other: object) -> bool:
    """Return whether two values of a dataset's key name the same data. A loaded dataset's name says nothing."""
    entries = [[id(e.rows) if isinstance(e, LoadedSource) else e for e in as_list(value)] for value in (one, other)]
    return entries[0] == entries[1]


def _identity(file: Path) -> _FileId:
    stat = file.stat()
    return (stat.st_dev, stat.st_ino) if stat.st_ino else file.resolve()


def _is_hub_name(name: str) -> bool:
    path = Path(name)
    if path.exists() or not _HUB_NAME.fullmatch(name):
        return False
    return not Path(path.parts[0]).exists() and path.suffix.lower() != ".txt" and format_of(path) is None
