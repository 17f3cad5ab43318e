"""Turning what a user wrote into a value of its key's type.

Values stay text until that type is known, since YAML alone takes 2e-5 for text, and `off` for false. So a file, a flag
and a Python keyword all first become `Text`.
"""

import contextlib
import enum
import os
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, TypeAlias

import jsonargparse
import yaml

from longctx.config import LoadedSource, Recipe, Source, as_list
from longctx.config.keys import range_problem
from longctx.errors import UserError

KEYS = {key.name: key for key in fields(Recipe)}
SOURCE_KEYS = {key.name: key for key in fields(Source)}
LOADED_LABEL = "<Dataset "  # how the name of a dataset that was passed from Python starts

# A string or None, or lists and dicts of those. From Python, it may also hold `LoadedData`.
Text: TypeAlias = Any

_VERBATIM_KEYS = ("add_tokens", "add_special_tokens")
_MAX_DEPTH = 4  # the columns of a dataset in a `dataset_mixture` lie deepest
_MAX_NODES = 100_000  # YAML's aliases let a short file hold any number


@dataclass(frozen=True)
class LoadedData:
    """A dataset, or a dict of splits, of the `datasets` library."""

    label: str
    data: Any

    def __repr__(self) -> str:
        return self.label


def node_text(node: yaml.Node) -> Text:
    """Return a YAML node as text."""
    return _node_text(node, 0, iter(range(_MAX_NODES)))


def _node_text(node: yaml.Node, depth: int, budget: Iterator[int]) -> Text:
    if next(budget, None) is None:
        raise UserError(f"this value has more than {_MAX_NODES:,} parts")
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if depth >= _MAX_DEPTH:
        raise UserError("this value is nested too deeply")
    if isinstance(node, yaml.SequenceNode):
        return [_node_text(item, depth + 1, budget) for item in node.value]
    mapping = {str(key.value): _node_text(value, depth + 1, budget) for key, value in node.value}
    if len(mapping) < len(node.value):
        raise UserError("a key is given twice")
    return mapping


def python_text(value: object, loaded: dict[int, LoadedData]) -> Text:
    """Return a Python value as text. `loaded` gathers the datasets, so that each object gets one label."""
    library = sys.modules.get("datasets")  # a program that has a dataset has imported it
    kinds = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
    if library and isinstance(value, tuple(getattr(library, kind) for kind in kinds)):
        return loaded.setdefault(id(value), LoadedData(f"{LOADED_LABEL}{len(loaded) + 1}>", value))
    if isinstance(value, enum.Enum):
        return python_text(value.value, loaded)
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(name): python_text(item, loaded) for name, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [python_text(item, loaded) for item in (sorted(value) if isinstance(value, set) else value)]
    if isinstance(value, bool | int | float) or type(value).__name__.startswith(("bool", "int", "float", "dtype")):
        return str(value).lower().removeprefix("torch.")  # NumPy's scalars and PyTorch's dtypes too
    raise UserError(f"a recipe holds no value of type {type(value).__name__}; give text, a number, a path or a Dataset")


def plain(value: Text) -> Any:
    """Return text as the None, truth value or number that it spells. An empty value is None."""
    if not isinstance(value, str):
        return value or None
    words = {"": None, "null": None, "none": None, "true": True, "yes": True, "on": True, "false": False, "off": False}
    with contextlib.suppress(ValueError):
        return float(value)
    return (words | {"no": False}).get(value.lower(), value)


def structured(name: str, value: Text) -> Text:
    """Return the mapping or list that a flag writes as in YAML, or else the value unchanged."""
    if not isinstance(value, str) or not value.startswith(("{", "[{")) or Path(value[:200]).exists():
        return value
    try:
        return node_text(typing.cast(yaml.Node, yaml.compose(value, yaml.SafeLoader)))  # None only for empty text
    except (yaml.YAMLError, RecursionError):
        raise UserError(f"{name}: {value[:200]!r} is not a mapping such as '{{name: value, name: value}}'") from None


def parse_key(name: str, value: Text) -> Any:
    """Return the value of one of the recipe's keys as its type, within its bounds."""
    hint, is_set = KEYS[name].type, value not in (None, "null")
    if Source in typing.get_args(hint) and is_set:
        value = structured(name, value)
        return [_source(name, entry) for entry in value] if isinstance(value, list) else _source(name, value)
    if name in _VERBATIM_KEYS and is_set:  # a token such as [TOOL] or 1 is not to be read as YAML
        if all(isinstance(token, str) and token for token in as_list(value)):
            return value
        raise UserError(f"{name} takes a token or a list of tokens; in a recipe, put each in quotes")
    typed = convert(name, hint, structured(name, value) if dict in _kinds(hint) else value)
    if problem := range_problem(KEYS[name], typed):
        raise UserError(problem)
    return typed


def convert(name: str, hint: Any, value: Text) -> Any:
    """Return text as the type `hint`."""
    kinds = _kinds(hint)
    if str in kinds and kinds <= {str, type(None)} and isinstance(value, str) and value != "null":
        return value
    if list in kinds and str not in kinds and isinstance(value, str) and value != "null" and value[:1] != "[":
        value = value.replace(",", " ").split()  # one item needs no brackets
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=hint)
    with contextlib.suppress(jsonargparse.ArgumentError, ValueError, OverflowError, RecursionError):
        typed = parser.parse_object({"value": value}).value
        if typed is not None or type(None) in kinds:
            return typed
    raise UserError(f"{name} takes {describe_type(hint)}, not {'nothing' if value is None else repr(value)[:200]}")


def describe_type(hint: Any) -> str:
    """Return a key's type in words."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return ", ".join(parts)
    if origin is list:
        return f"a list of: {describe_type(parts[0])}" if typing.get_origin(parts[0]) is Literal else "a list"
    if origin is dict:
        return "{name: value, ...}"
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Source: "{path: ..., ...}"}
    left_out = (type(None), int) if float in parts else (type(None),)
    return words.get(hint) or " or ".join(describe_type(part) for part in parts if part not in left_out)


def _kinds(hint: Any) -> set[Any]:
    """Return the classes that a type allows, such as `list` for `list[int] | None`."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return {typing.get_origin(part) or part for part in (typing.get_args(hint) if is_union else [hint])}


def _source(name: str, entry: Text) -> str | Source:
    entry = {"path": entry} if isinstance(entry, LoadedData) else structured(name, entry)
    if not isinstance(entry, dict):
        return convert(name, str, entry)
    if unknown := [key for key in entry if key not in SOURCE_KEYS]:
        raise UserError(f"{name} has no key {unknown[0]!r}; it takes {', '.join(SOURCE_KEYS)}")
    loaded = entry["path"] if isinstance(entry.get("path"), LoadedData) else None
    entry = entry | {"path": loaded.label} if loaded else entry
    settings = {key: convert(f"{name}'s {key}", SOURCE_KEYS[key].type, value) for key, value in entry.items()}
    if loaded is None:
        return Source(**settings)
    rows = loaded.data
    if isinstance(rows, dict):
        split = settings.pop("split", None) or ("train" if name == "dataset" else None)
        if split not in rows:
            raise UserError(f"{name} has the splits {', '.join(map(str, rows))}; pass one of them")
        rows, settings["path"] = rows[split], f"{loaded.label[:-1]}, {split}>"
    if extra := [key for key in ("subset", "split", "revision", "format") if settings.get(key)]:
        raise UserError(f"{name} is already loaded, and so has no {extra[0]}")
    return LoadedSource(**settings, rows=rows)
