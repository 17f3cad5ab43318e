"""Splits and subsets of a dataset on disk, which only the names of its folders and files tell."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from longctx.data.sources.folders import PROSE
from longctx.data.sources.formats import row_format, suffix_of

_TRAINING = ("train", "training", "trainset")
_VALIDATION = ("validation", "valid", "val", "dev", "validate", "valset", "devset", "eval", "evaluation")
_TEST = ("test", "testing", "testset")
_HELD_OUT = (*_VALIDATION, *_TEST, "heldout", "holdout")
_WORD = re.compile(r"(?i:h[eo]ld[-_ ]?out)|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_FILLERS = {"of", "set", "data", "split", "part", "shard"}


def named(word: str, files: Sequence[Path], root: Path) -> list[Path]:
    """Return the files in a folder of that name or else, like `wiki-train-0.parquet`, with it in their own name."""
    synonyms = next((words for words in (_TRAINING, _VALIDATION, _TEST) if word.lower() in words), ())
    for name in (word.lower(), *synonyms):
        pattern = re.compile(rf"(?<![a-z]){re.escape(name)}(?![a-z])", re.IGNORECASE)
        inside = [file for file in files if name in map(str.lower, file.relative_to(root).parts[:-1])]
        if found := inside or [file for file in files if pattern.search(file.name) or name in _words(file.name)]:
            return found
    return []


def held_out_among(files: Sequence[Path], has_rows: bool = False, needs_training: bool = False) -> Path | None:
    """Return a file that is named as held out, if others beside it are not.

    A book's title may hold any word, and source code has folders of tests, so a document counts only if a training
    document stands opposite it. `needs_training` asks the same of files of rows; `has_rows` says that all are such.
    """
    if len(files) < 2:
        return None
    paths = {file: Path(os.path.abspath(file)) for file in files}
    root = os.path.commonpath([path.parent for path in paths.values()])
    parts = {file: path.relative_to(root).parts for file, path in paths.items()}
    tables = {file for file in files if has_rows or row_format(file)}
    data = [
        file
        for file in files
        if file in tables or suffix_of(file) in {*PROSE, "", *(f".{w}" for w in (*_TRAINING, *_HELD_OUT))}
    ]
    splits = {file: _split_of(parts[file]) for file in data}
    training = {shape for file, (split, shape) in splits.items() if split == "training"}
    has_training_table = any(splits[file][0] == "training" for file in tables)
    has_others = any(split != "held out" for split, _ in splits.values())
    for file, (split, shape) in splits.items():
        if split != "held out":
            continue
        if shape in training or (file in tables and has_training_table):
            return file
        if has_others and not needs_training and _is_only_a_split(parts[file], is_table=file in tables):
            return file
    return None


def _split_of(parts: Sequence[str]) -> tuple[str | None, tuple[str, ...]]:
    """Return the split that a path's outermost such name says, and what the path is without that word."""
    for depth, part in enumerate(parts):
        words = _words(part)
        says = {"training": set(words) & set(_TRAINING), "held out": set(words) & set(_HELD_OUT)}
        if len(found := [split for split, own in says.items() if own]) == 1:
            return found[0], (*parts[:depth], *(word for word in words if word not in says[found[0]]))
    return None, ()


def _is_only_a_split(parts: Sequence[str], is_table: bool) -> bool:
    """Return whether a path can mean nothing but held-out data, as `test.txt` or `chat_test.jsonl`."""
    *folders, name = parts
    while (suffix := Path(name).suffix) and suffix[1:].lower() not in _HELD_OUT:
        name = name.removesuffix(suffix)
    words = [word for word in _words(name) if word not in _FILLERS]
    if not is_table:
        return not folders and len(words) == 1 and words[0] in _HELD_OUT
    return any(folder.lower() in _HELD_OUT for folder in folders) or (bool(words) and words[-1] in _HELD_OUT)


def _words(name: str) -> list[str]:
    return [re.sub("[-_ ]", "", word.lower()) for word in _WORD.findall(name)]
