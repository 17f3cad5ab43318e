"""Finding, reading and writing recipes' files."""

import difflib
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from longctx import atomic
from longctx.config import FORMAT_VERSION, Recipe, Source
from longctx.errors import UserError
from longctx.recipe_files.draft import Draft
from longctx.recipe_files.values import node_text


def shipped_recipes() -> dict[str, Path]:
    """Return the files of the recipes that come with longctx, by name."""
    package = Path(__file__).parents[1]
    folder = package / "recipes"
    if not folder.is_dir():  # a checkout keeps them at its top level
        folder = package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def find_recipe(name: str) -> Path:
    """Return the file of that path, or of the shipped recipe of that name."""
    shipped = shipped_recipes()
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    if name not in shipped:
        nearest = difflib.get_close_matches(name, shipped, n=1, cutoff=0.8)
        suggestion = f" (did you mean {nearest[0]}?)" if nearest else ""
        raise UserError(f"{name} is neither a file nor one of `longctx recipes`{suggestion}")
    return shipped[name]


def read_into(draft: Draft, path: Path) -> None:
    """Add the keys of a recipe's file to the draft."""
    try:
        document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; it holds no-break spaces, which are not spaces to YAML" if b"\xc2\xa0" in path.read_bytes() else ""
        raise UserError(f"{path}{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
    if not isinstance(document, yaml.MappingNode):
        raise UserError(f"{path} must hold lines of `key: value`")
    for key, value in document.value:
        name = key.value if isinstance(key, yaml.ScalarNode) else "?"
        is_repeated, draft.lines[name] = name in draft.lines, key.start_mark.line + 1
        with draft.checking(name):
            if is_repeated:
                raise UserError(f"{name} is given twice")
            draft.values[name] = node_text(value)


def recipe_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the value of every key, as plain data. A dataset that was passed from Python is only named."""

    def as_data(value: object) -> Any:
        if isinstance(value, Source):
            return {key.name: as_data(getattr(value, key.name)) for key in fields(Source)}
        if isinstance(value, dict):  # a copy, or YAML would write a second use of it as an alias
            return dict(value)
        return [as_data(item) for item in value] if isinstance(value, list) else value

    settings = {key.name: as_data(getattr(recipe, key.name)) for key in fields(recipe)}
    return {"format_version": FORMAT_VERSION} | settings  # first, so that an older reader stops at it


def save_recipe(recipe: Recipe, path: Path) -> None:
    atomic.write(path, yaml.safe_dump(recipe_settings(recipe), sort_keys=False, allow_unicode=True, encoding="utf-8"))
