"""From a command line, or a Python call, to a checked recipe. A mistake in it shows before torch is imported."""

import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from longctx.commands.environment import LAUNCHER_PID, set_library_defaults
from longctx.config import Recipe
from longctx.recipe_files import load_recipe
from longctx.recipe_files.paths import PATH_KEYS

# The keys whose files each command reads. `eval` may find its model in output_dir, or in a checkpoint.
_FILES_READ = {
    "train": PATH_KEYS,
    "plan": ("model_name_or_path", "deepspeed"),
    "check": ("model_name_or_path", "deepspeed"),
    "data": ("model_name_or_path", "dataset", "eval_dataset", "chat_template"),
    "eval": ("eval_dataset", "deepspeed"),
}


class Invocation(NamedTuple):
    """What a command that takes a recipe was asked to do."""

    recipe: Recipe
    flagged_keys: frozenset[str]  # the keys that flags gave, rather than the recipe's file
    argv: list[str]  # to run the same command on each rank


def read_invocation(command: str, name: str | None, flags: dict[str, Any], argv: list[str]) -> Invocation:
    """Load the recipe of that name, with the command line's flags over it."""
    set_library_defaults()
    must_exist = set(_FILES_READ[command])
    if command == "eval":
        must_exist |= flags.keys() & {"model_name_or_path", "resume_from_checkpoint", "chat_template"}
        if not name and "resume_from_checkpoint" in flags:  # a checkpoint names its own base
            flags = {"model_name_or_path": str(flags["resume_from_checkpoint"])} | flags
    return Invocation(read_recipe(name, flags, must_exist, is_plan=command == "plan"), frozenset(flags), argv)


def read_recipe(
    name: str | None, flags: Mapping[str, Any], must_exist: Collection[str], *, is_plan: bool = False
) -> Recipe:
    """Return the recipe to run on this machine, and tell the user what is worth knowing about how it was read."""
    recipe = load_recipe(name, flags, must_exist=must_exist, tell=_tell)
    if name == "quickstart" and not is_plan and not Path(name).is_file():
        import torch

        if not torch.cuda.is_available():
            _tell("There is no GPU, so this is the recipe quickstart-cpu")
            return load_recipe("quickstart-cpu", flags)
    return recipe


def _tell(note: str) -> None:
    if os.environ.get("RANK", "0") == "0" and LAUNCHER_PID not in os.environ:  # our own launcher has said it
        print(f"{note}.", file=sys.stderr)
