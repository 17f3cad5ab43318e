"""Finding, reading and writing recipes."""

import difflib
import typing
from collections.abc import Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Literal

import jsonargparse
import yaml

from longctx.config import FORMAT_VERSION, Recipe, UserError

KEYS = {key.name: key for key in fields(Recipe)}


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parent
    folder = package / "recipes"
    if not folder.is_dir():  # a checkout keeps them at its top level
        folder = package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def load_recipe(name: str | None, flags: dict[str, Any]) -> Recipe:
    """The recipe of that file or shipped name, overridden by `flags`, whose values may still be text."""
    settings = {}
    if name is not None:
        path = _find(name)
        settings = {"output_dir": f"runs/{path.stem}", **_read(path)}
    settings |= flags
    return Recipe(**{key: _typed(key, value) for key, value in settings.items()})


def save_recipe(recipe: Recipe, path: Path) -> None:
    settings = {"format_version": FORMAT_VERSION} | asdict(recipe)  # first, so that an older reader stops at it
    path.write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")


def unknown_key(key: str) -> UserError:
    return UserError(f"unknown key {key!r}{_suggestion(key, KEYS)}; `longctx train --help` lists the keys")


def describe_type(hint: Any) -> str:
    if typing.get_origin(hint) is Literal:
        return ", ".join(typing.get_args(hint))
    if typing.get_origin(hint) is list:
        return f"a list, each {describe_type(typing.get_args(hint)[0])}"
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    return words.get(hint) or " or ".join(describe_type(h) for h in typing.get_args(hint) if h is not type(None))


def _find(name: str) -> Path:
    shipped = shipped_recipes()
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    if name not in shipped:
        raise UserError(f"{name} is neither a file nor one of `longctx recipes`{_suggestion(name, shipped)}")
    return shipped[name]


def _read(path: Path) -> dict[str, Any]:
    """Values stay text until their key's type is known: YAML alone takes 2e-5 for text, and `off` for false."""
    try:
        document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text") from None
    if not isinstance(document, yaml.MappingNode):
        raise UserError(f"{path} must hold lines of `key: value`")
    settings = {}
    for key, value in document.value:
        name = str(key.value)
        try:
            if name in settings:
                raise UserError(f"{name} is given twice")
            settings[name] = _typed(name, _as_text(value))
        except UserError as error:
            raise UserError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return settings


def _as_text(node: yaml.Node, nested: bool = False) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode) and not nested:
        return [_as_text(item, nested=True) for item in node.value]
    raise UserError("keys are flat: a value is text, a number or a list of those")


def _typed(name: str, value: Any) -> Any:
    if name not in KEYS:
        raise unknown_key(name)
    hint = KEYS[name].type
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=hint)
    try:
        typed = parser.parse_object({"value": value}).value
        if name == "format_version" and typed and typed > FORMAT_VERSION:
            raise UserError(f"format_version is {typed}; upgrade longctx, which reads up to {FORMAT_VERSION}")
        if typed is not None or type(None) in typing.get_args(hint):
            return typed
    except jsonargparse.ArgumentError:
        pass
    raise UserError(f"{name} takes {describe_type(hint)}, not {'nothing' if value is None else repr(value)}")


def _suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" (did you mean {nearest[0]}?)" if nearest else ""
