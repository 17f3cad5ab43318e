"""From the ways in which TRL's and the alignment-handbook's recipes name their data to `dataset` and `eval_dataset`."""

import re
from collections.abc import Collection
from pathlib import Path

from longctx.config import as_list
from longctx.errors import UserError
from longctx.recipe_files.draft import Draft
from longctx.recipe_files.paths import may_be_on_hub
from longctx.recipe_files.values import Text, plain, structured

DATA_KEYS = ("dataset_mixture", "datasets", "dataset_mixer", "dataset_name")  # of several, TRL takes the first
_DETAILS = ("dataset_config", "dataset_train_split", "dataset_test_split", "dataset_splits")
_BUILDERS = ("json", "csv", "parquet", "arrow")  # the names with which `load_dataset` reads local files

Entry = dict[str, Text]  # the keys of a `Source`


def translate(draft: Draft) -> None:
    """Leave none of TRL's keys for data in the draft."""
    readers = {"dataset_mixture": _mixture, "datasets": _datasets, "dataset_mixer": _mixer}
    if name := _chosen_key(draft):
        with draft.checking(name):
            readers.get(name, _named)(draft, name)
        if name in draft.failed:
            draft.failed.add("dataset")
    draft.ignore(*DATA_KEYS, *_DETAILS)

    if (column := draft.values.pop("dataset_text_field", None)) not in (None, "text"):
        draft.derive("columns", {"text": column}, "dataset_text_field")
    for name, other in (("eval_dataset", "test_split_size"), ("test_split_size", "eval_dataset")):
        if draft.has(name) and draft.has(other) and draft.overrides(name, other):
            draft.ignore(other)
    if _lacks_held_out_data(draft) and draft.has("eval_strategy") and not draft.has("eval_tasks"):
        draft.notes.append("There is no eval_dataset or test_split_size, so evaluation is only needle retrieval")


def _chosen_key(draft: Draft) -> str | None:
    """Return the key that names the data, if there is something to translate about it."""
    given = list(filter(draft.has, (*DATA_KEYS, "dataset")))
    strongest = [name for name in given if name not in draft.lines] or given
    if len(strongest) > 1 and "dataset" in strongest:
        draft.refuse(strongest[0], f"{strongest[0]} and dataset both name the data; remove one")
        return None
    if given == ["dataset"]:
        return "dataset" if any(map(draft.has, _DETAILS)) else None
    return None if strongest in ([], ["dataset"]) else strongest[0]  # a replaced dataset takes its details with it


def _lacks_held_out_data(draft: Draft) -> bool:
    evaluates = draft.values.get("eval_strategy") in ("steps", "epoch") or draft.has("eval_steps")
    return evaluates and not draft.has("eval_dataset") and not draft.has("test_split_size")


def _named(draft: Draft, name: str) -> None:
    """Translate one dataset's name, with its configuration and its splits."""
    path, subset = draft.values.pop(name), draft.values.pop("dataset_config", None)
    split = draft.values.pop("dataset_train_split", None) or "train"
    if not isinstance(path, str):
        if name != "dataset" or subset or split != "train":
            raise UserError(f"{name} must be one name or path, to go with dataset_config and dataset_train_split")
        draft.values[name] = path
        return
    draft.derive("dataset", _entry(path, subset, split), name)
    test_split = draft.values.get("dataset_test_split") or "test"
    if _lacks_held_out_data(draft) and (test_split != "test" or may_be_on_hub(path) or _has_split(path, "test")):
        draft.values.pop("dataset_test_split", None)
        draft.derive("eval_dataset", _entry(path, subset, test_split), name)


def _datasets(draft: Draft, name: str) -> None:
    """Translate TRL's list of `DatasetConfig`."""
    known = ("path", "name", "data_dir", "data_files", "split", "columns", "fraction")
    entries = []
    for given in _mappings(name, draft.values.pop(name), known):
        if given.get("fraction") is not None:
            raise UserError(
                f"{name}: fraction, a share of the rows, is not supported; write dataset, and give each entry a "
                "weight, which is its share of the tokens, or a row_share, which is how much of it to take"
            )
        entries += [entry | _selection(given.get("columns")) for entry in _loaded_by(name, given)]
    draft.derive("dataset", entries, name)


def _loaded_by(name: str, given: dict[str, Text]) -> list[Entry]:
    """Return what `load_dataset` reads with these arguments."""
    path, split = str(given.get("path") or ""), given.get("split") or "train"
    folder, files = given.get("data_dir"), given.get("data_files")
    if not folder and not files:
        return [_entry(path, given.get("name"), split)]
    if path not in _BUILDERS and not Path(path).expanduser().is_dir():
        raise UserError(f"{name}: data_dir and data_files are supported for local rows; on the Hub, give name or split")
    root = Path("" if path in _BUILDERS else path, str(folder or ""))
    if not files:
        return [_entry(str(root), None, split)]
    by_split = files if isinstance(files, dict) else {"train": files}
    if str(split) not in by_split:
        raise UserError(f"{name}: data_files has no split {split}")
    return [{"path": str(root / str(file))} for file in as_list(by_split[split])]


def _mixture(draft: Draft, name: str) -> None:
    """Translate the handbook's mixture, in which a weight is the share of a dataset's rows to take."""
    mixture, *_ = _mappings(name, draft.values.pop(name), ("datasets", "seed", "test_split_size"))
    entries = [
        _entry(given.get("id"), given.get("config"), given.get("split") or "train")
        | _selection(given.get("columns"), given.get("weight"))
        for given in _mappings(name, mixture.get("datasets"), ("id", "config", "split", "columns", "weight"))
    ]
    draft.derive("dataset", entries, name)
    for key, own_key in (("seed", "split_seed"), ("test_split_size", "test_split_size")):
        if mixture.get(key) is not None:
            draft.derive(own_key, mixture[key], name)


def _mixer(draft: Draft, name: str) -> None:
    """Translate the handbook's earlier mixture: each dataset's share, and the splits that all of them have."""
    shares = structured(name, draft.values.pop(name))
    splits = as_list(draft.values.pop("dataset_splits", None) or ["train", "test"])
    if not isinstance(shares, dict) or not all(re.search("train|test", str(split)) for split in splits):
        raise UserError(f"{name} takes {{name: share, ...}}, and dataset_splits names that hold train or test")
    training = [split for split in splits if "train" in split]
    entries = [_entry(path, None, split) | _selection(None, shares[path]) for path in shares for split in training]
    draft.derive("dataset", entries, name)
    held_out = [_entry(path, None, split) for path in shares for split in splits if split not in training]
    if held_out and _lacks_held_out_data(draft):
        draft.derive("eval_dataset", held_out, name)


def _mappings(name: str, value: Text, known: Collection[str]) -> list[dict[str, Text]]:
    mappings = [structured(name, item) for item in as_list(structured(name, value))]
    if not mappings or not all(isinstance(mapping, dict) for mapping in mappings):
        raise UserError(f"{name} takes mappings with the keys {', '.join(known)}")
    if unknown := [key for mapping in mappings for key in mapping if key not in known]:
        raise UserError(f"{name} has no key {unknown[0]!r}; it takes {', '.join(known)}")
    return mappings


def _entry(path: Text, subset: Text, split: Text) -> Entry:
    """Return a dataset as longctx names it. To `load_dataset`, local files that name no split are `default/train`."""
    if isinstance(path, str) and not may_be_on_hub(path):
        subset = None if subset == "default" else subset
        split = None if split == "train" and not _has_split(path, "train") else split
    return {"path": path, "subset": subset, "split": split}


def _has_split(path: str, split: str) -> bool:
    """Return whether a local folder holds a file or a folder that is named for the split."""
    folder, word = Path(path).expanduser(), re.compile(rf"(?<![a-z]){split}(?![a-z])", re.IGNORECASE)
    return folder.is_dir() and any(word.search(file.name) for file in folder.rglob("*"))


def _selection(columns: Text, share: Text = None) -> Entry:
    return {"select_columns": columns, "row_share": None if plain(share) == 1 else share}
