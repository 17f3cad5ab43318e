"""Making a `Recipe` of a file and flags, and finding all their problems at once."""

import contextlib
import difflib
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from longctx.config import FORMAT_VERSION, Recipe
from longctx.errors import RecipeError, UserError
from longctx.recipe_files import foreign
from longctx.recipe_files.draft import Draft
from longctx.recipe_files.files import find_recipe, read_into
from longctx.recipe_files.paths import check_exists
from longctx.recipe_files.values import KEYS, LoadedData, convert, parse_key, python_text

_LIKELY_TYPO = 0.86  # difflib's ratio. `max_lenght` has 0.9 with max_length, and `min_length` 0.8


def load_recipe(
    name: str | None,
    flags: Mapping[str, Any],
    *,
    must_exist: Collection[str] = (),
    tell: Callable[[str], object] = lambda note: None,
) -> Recipe:
    """Return the recipe of that file or shipped name, overridden by `flags`, which are text or Python's values.

    Both may use TRL's keys. `must_exist` are the keys whose files the caller is going to read, and `tell` gets each
    line that the user should see about how the recipe was read. A `RecipeError` holds all that is wrong.
    """
    draft = _gather(name, flags)
    foreign.translate(draft)
    if draft.path and "output_dir" not in draft.values:
        draft.values["output_dir"] = f"runs/{draft.path.stem}"
    settings = {}
    for key, value in list(draft.values.items()):
        with draft.checking(key):
            if key not in KEYS:
                raise _unknown_key(key, value)
            settings[key] = parse_key(key, value)
    for key in settings:
        with draft.checking(key):
            if key in must_exist:
                check_exists(key, settings)

    ignored = [f"These keys change nothing here, and may stay: {', '.join(draft.ignored)}"] if draft.ignored else []
    try:
        recipe = Recipe(**settings)
    except RecipeError as error:
        # A rule that names a key without a value would only repeat that key's problem, or mislead.
        unknown = draft.failed - settings.keys()
        further = [problem for problem in error.problems if unknown.isdisjoint(re.findall(r"\w+", problem))]
        raise RecipeError(draft.problems + further, ignored) from None
    if draft.problems:
        raise RecipeError(draft.problems, ignored)
    for note in (*ignored, *draft.notes):
        tell(note)
    return recipe


def _gather(name: str | None, flags: Mapping[str, Any]) -> Draft:
    draft = Draft(None if name is None else find_recipe(name))
    if draft.path:
        read_into(draft, draft.path)
    loaded: dict[int, LoadedData] = {}
    for key, value in flags.items():
        draft.lines.pop(key, None)
        try:
            draft.values[key] = python_text(value, loaded)
        except UserError as error:
            draft.refuse(key, f"{key}: {error}")
    version = FORMAT_VERSION
    with contextlib.suppress(UserError):  # it is reported with the other keys
        version = convert("format_version", int, draft.values.get("format_version", str(FORMAT_VERSION)))
    if version > FORMAT_VERSION:  # its other keys may mean anything
        raise UserError(f"format_version is {version}; upgrade longctx, which reads up to {FORMAT_VERSION}")
    return draft


def _unknown_key(key: str, value: object) -> UserError:
    if suggestion := _likely_key(key):
        return UserError(f"unknown key {key!r} (did you mean {suggestion}?)")
    if isinstance(value, dict):
        return UserError(f"keys are flat, and {key} is none; `longctx train --help` lists them")
    return UserError(f"unknown key {key!r}; `longctx train --help` lists the keys")


def _likely_key(key: str) -> str | None:
    """Return the key that was most likely meant: one that differs by a typo, or that is elsewhere called so."""
    key = re.sub(r"[-\s]+", "_", key.lower())
    if key in foreign.OTHER_NAMES:
        return foreign.OTHER_NAMES[key]
    known = [*KEYS, *foreign.TRL_KEYS]
    transposed = (name for name in known if sorted(name) == sorted(key))
    return next(transposed, None) or next(iter(difflib.get_close_matches(key, known, 1, _LIKELY_TYPO)), None)
