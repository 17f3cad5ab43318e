"""Finding, reading and writing recipes."""

import contextlib
import difflib
import typing
from collections.abc import Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Literal

import jsonargparse
import yaml

from longctx import atomic
from longctx.config import FORMAT_VERSION, Recipe, Source, as_list
from longctx.errors import UserError

KEYS = {key.name: key for key in fields(Recipe)}
_TOKEN_KEYS = ("add_tokens", "add_special_tokens")
_SOURCE_KEYS = {key.name: key for key in fields(Source)}


def shipped_recipes() -> dict[str, Path]:
    """Return the files of the recipes that come with longctx, by name."""
    package = Path(__file__).parent
    folder = package / "recipes"
    if not folder.is_dir():  # a checkout keeps them at its top level
        folder = package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def load_recipe(name: str | None, flags: dict[str, Any]) -> Recipe:
    """Return the recipe of that file or shipped name, overridden by `flags`, whose values may still be text."""
    settings = {}
    if name is not None:
        path = _find(name)
        settings = {"output_dir": f"runs/{path.stem}", **_read(path)}
    return Recipe(**settings | {key: _parse_key(key, value) for key, value in flags.items()})


def save_recipe(recipe: Recipe, path: Path) -> None:
    settings = {"format_version": FORMAT_VERSION} | asdict(recipe)  # first, so that an older reader stops at it
    atomic.write(path, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, encoding="utf-8"))


def unknown_key(key: str) -> UserError:
    return UserError(f"unknown key {key!r}{_suggestion(key, KEYS)}; `longctx train --help` lists the keys")


def describe_type(hint: Any) -> str:
    """Return a key's type hint in words, for `--help` and for errors."""
    if typing.get_origin(hint) is Literal:
        return ", ".join(typing.get_args(hint))
    if typing.get_origin(hint) is list:
        item = typing.get_args(hint)[0]
        return f"a list of: {describe_type(item)}" if typing.get_origin(item) is Literal else "a list"
    words: dict[Any, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    words |= {Source: "{path: ..., ...}", dict[str, str]: "{name: value, ...}"}
    return words.get(hint) or " or ".join(describe_type(h) for h in typing.get_args(hint) if h is not type(None))


def _find(name: str) -> Path:
    shipped = shipped_recipes()
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    if name not in shipped:
        raise UserError(f"{name} is neither a file nor one of `longctx recipes`{_suggestion(name, shipped)}")
    return shipped[name]


def _read(path: Path) -> dict[str, Any]:
    """Return the keys of a recipe's file.

    Values stay text until their key's type is known: YAML alone takes 2e-5 for text, and `off` for false.
    """
    try:
        document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
    if not isinstance(document, yaml.MappingNode):
        raise UserError(f"{path} must hold lines of `key: value`")
    settings = {}
    for key, value in document.value:
        name = str(key.value)
        try:
            if name in settings:
                raise UserError(f"{name} is given twice")
            settings[name] = _parse_key(name, _as_text(value))
        except UserError as error:
            raise UserError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return settings


def _as_text(node: yaml.Node, depth: int = 0) -> Any:
    """Return a YAML node as lists and dicts in which every value is text or None."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if depth > 2:  # the columns of a dataset in a list are the deepest; an alias could go on for ever
        raise UserError("this value is nested too deeply")
    if isinstance(node, yaml.SequenceNode):
        return [_as_text(item, depth + 1) for item in node.value]
    mapping = {str(key.value): _as_text(value, depth + 1) for key, value in node.value}
    if len(mapping) < len(node.value):
        raise UserError("a key is given twice")
    return mapping


def _parse_key(name: str, value: Any) -> Any:
    """Return a value as its key's type."""
    if name not in KEYS and isinstance(value, dict):
        raise UserError(f"keys are flat, and {name} is none; `longctx train --help` lists them")
    if name not in KEYS:
        raise unknown_key(name)
    hint = KEYS[name].type
    if Source in typing.get_args(hint) and value not in (None, "null"):
        return (
            [_parse_source(name, entry) for entry in value] if isinstance(value, list) else _parse_source(name, value)
        )
    if name in _TOKEN_KEYS and value not in (None, "null"):  # a token such as [TOOL] or 1 is not to be read as YAML
        if all(isinstance(token, str) and token for token in as_list(value)):
            return value
        raise UserError(f"{name} takes a token or a list of tokens; in a recipe, put each in quotes")
    typed = _convert(name, hint, _parse_mapping(name, value) if name == "columns" else value)
    if name == "format_version" and typed > FORMAT_VERSION:
        raise UserError(f"format_version is {typed}; upgrade longctx, which reads up to {FORMAT_VERSION}")
    return typed


def _parse_source(name: str, entry: Any) -> str | Source:
    entry = _parse_mapping(name, entry)
    if not isinstance(entry, dict):
        return _convert(name, str, entry)
    if unknown := [key for key in entry if key not in _SOURCE_KEYS]:
        raise UserError(f"{name} has no key {unknown[0]!r}; it takes {', '.join(_SOURCE_KEYS)}")
    return Source(**{key: _convert(f"{name}'s {key}", _SOURCE_KEYS[key].type, v) for key, v in entry.items()})


def _parse_mapping(name: str, value: Any) -> Any:
    """Return the mapping that a flag writes as in YAML, or else the value unchanged."""
    if not isinstance(value, str) or not value.startswith("{") or Path(value[:200]).exists():
        return value
    try:
        return _as_text(typing.cast(yaml.Node, yaml.compose(value, yaml.SafeLoader)))  # None only for empty text
    except (yaml.YAMLError, RecursionError):
        raise UserError(f"{name}: {value[:200]!r} is not a mapping such as '{{name: value, name: value}}'") from None


def _convert(name: str, hint: Any, value: Any) -> Any:
    kinds = {typing.get_origin(kind) or kind for kind in (hint, *typing.get_args(hint))}
    if list in kinds and str not in kinds and isinstance(value, str) and value != "null" and value[:1] != "[":
        value = value.replace(",", " ").split()  # one item needs no brackets
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=hint)
    with contextlib.suppress(jsonargparse.ArgumentError, ValueError, OverflowError, RecursionError):
        typed = parser.parse_object({"value": value}).value
        if typed is not None or type(None) in typing.get_args(hint):
            return typed
    raise UserError(f"{name} takes {describe_type(hint)}, not {'nothing' if value is None else repr(value)[:200]}")


def _suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" (did you mean {nearest[0]}?)" if nearest else ""
