"""Describing the recipe's keys: in `--help`, in docs/keys.md, and as the keywords of `longctx.train`.

`python -m longctx.recipe_files.reference`, in a checkout, writes the last two anew.
"""

import re
import textwrap
import typing
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal

from longctx.config import Recipe
from longctx.config.groups import Group
from longctx.recipe_files.foreign import axolotl, trl_table
from longctx.recipe_files.values import KEYS, SOURCE_KEYS, describe_type

GROUPS = [group for group in reversed(Recipe.__bases__) if issubclass(group, Group)]
_GENERATED = "`python -m longctx.recipe_files.reference` generates this file"
_BOUNDS = {"least": "at least", "above": "above", "most": "at most", "below": "below"}


def key_help(verb: str, width: int) -> str:
    """Return the keys that a command uses, in their groups, wrapped to `width`."""
    sections = []
    for group in GROUPS:
        keys = [key for key in fields(group) if verb in _verbs(group, key)]
        column = max((len(key.name) for key in keys), default=0) + 6
        lines = [
            textwrap.fill(
                _help_line(key), width, initial_indent=f"  --{key.name}".ljust(column), subsequent_indent=" " * column
            )
            for key in keys
        ]
        sections += ["\n".join([f"{group.title}:", *lines])] if keys else []
    return "\n\n".join(sections)


def generated_files() -> dict[str, str]:
    """Return the text of each generated file, by its path in a checkout."""
    return {"docs/keys.md": _reference_page(), "longctx/config/keywords.py": _keywords_module()}


def _verbs(group: type[Group], key: Field[Any]) -> list[str]:
    return (key.metadata["verbs"] or group.verbs).split()


def _help_line(key: Field[Any]) -> str:
    choices, default = " | ".join(_choices(key.type)), _default(key)
    default = "" if default == "false" else default
    return key.metadata["help"] + (f": {choices}" if choices else "") + (f" [{default}]" if default else "")


def _choices(hint: Any) -> list[str]:
    if typing.get_origin(hint) is Literal:
        return list(typing.get_args(hint))
    return [choice for part in typing.get_args(hint) for choice in _choices(part)]


def _default(key: Field[Any]) -> str:
    default = key.metadata["default"]
    return " ".join(map(str, default)) if isinstance(default, list) else "" if default is None else str(default).lower()


def _reference_page() -> str:
    lines = [
        "# Keys",
        "",
        "Each key can stand in a [recipe](training.md#recipes), be a flag, or be a keyword of",
        "[`longctx.train`](training.md#from-python). Every command accepts all of them. Its `--help` shows those that",
        f"it uses. {_GENERATED}.",
    ]
    for group in GROUPS:
        lines += ["", f"## {group.title}", "", "| Key | Meaning | Takes | Default | Used by |", "|---|---|---|---|---|"]
        lines += [f"{_row(key)} {', '.join(_verbs(group, key))} |" for key in fields(group)]
    lines += ["", "## An entry of `dataset`", "", "| Key | Meaning | Takes | Default |", "|---|---|---|---|"]
    lines += map(_row, SOURCE_KEYS.values())
    return "\n".join(lines + _foreign_sections()) + "\n"


def _row(key: Field[Any]) -> str:
    bounds = [f"{words} {key.metadata[name]}" for name, words in _BOUNDS.items() if name in key.metadata]
    default = _default(key) and f"`{_default(key)}`"
    return f"| `{key.name}` | {key.metadata['help']} | {', '.join([describe_type(key.type), *bounds])} | {default} |"


def _foreign_sections() -> list[str]:
    def listed(introduction: str, names: typing.Iterable[str]) -> list[str]:
        return ["", textwrap.fill(f"{introduction} {', '.join(f'`{name}`' for name in sorted(names))}.", 120)]

    lines = ["", "## TRL's and transformers' keys", "", "[Coming from TRL or Axolotl](switching.md) explains these."]
    lines += listed("These are translated:", [*trl_table.RENAMED, *trl_table.TRANSLATED])
    lines += listed("These do not change the trained model, and are ignored:", trl_table.NO_EFFECT)
    lines += ["", "These are refused, unless their value asks for what longctx does anyway:", ""]
    lines += ["| Key | Why |", "|---|---|"]
    lines += [f"| `{name}` | {refusal.reason} |" for name, refusal in sorted(trl_table.REFUSED.items())]
    lines += ["", "## Axolotl's names", "", "| Axolotl | longctx |", "|---|---|"]
    return lines + [f"| `{name}` | `{own_name}` |" for name, own_name in sorted(axolotl.RENAMED.items())]


def _keywords_module() -> str:
    lines = [
        '"""The keywords of `longctx.train`, spelled out so that editors can complete them.',
        "",
        f"{_GENERATED}.",
        '"""',
        "",
        "from os import PathLike",
        "from typing import Literal, TypedDict",
        "",
        "from longctx.config.groups import ConversationPart, Schedule",
        "from longctx.config.sources import DatasetArgument",
        "",
        "",
        "class RecipeKeywords(TypedDict, total=False):",
    ]
    for name, key in KEYS.items():
        lines += [f"    {name}: {_keyword_type(key)}", f'    """{key.metadata["help"]}"""']
    return "\n".join(lines) + "\n"


def _keyword_type(key: Field[Any]) -> str:
    """Return a key's type as source code, with the further types that `longctx.train` takes for it."""
    named = {
        "dataset": "DatasetArgument",
        "eval_dataset": "DatasetArgument | None",
        "allow_left_out": "list[ConversationPart] | None",
        "lr_scheduler_type": "Schedule",
        "report_to": "str | list[str] | None",
    }
    source = named.get(key.name) or _type_source(key.type)
    is_path = re.search("_path$|_dir$|^deepspeed|^resume_from|^chat_template", key.name)
    return source.replace("str", "str | PathLike[str]") if is_path else source


def _type_source(hint: Any) -> str:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is None:
        return "None" if hint is type(None) else hint.__name__
    if origin is Literal:
        return f"Literal{list(parts)}".replace("'", '"')
    sources = map(_type_source, parts)
    return f"{origin.__name__}[{', '.join(sources)}]" if origin in (list, dict) else " | ".join(sources)


if __name__ == "__main__":
    for path, text in generated_files().items():
        (Path(__file__).parents[2] / path).write_text(text, encoding="utf-8")
