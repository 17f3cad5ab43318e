"""From a parsed command line to a checked recipe. A mistake in it shows before torch is imported."""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

from longctx.commands.environment import set_library_defaults
from longctx.config import Recipe
from longctx.recipe_files import KEYS, load_recipe


class Invocation(NamedTuple):
    """What a command that takes a recipe was asked to do."""

    recipe: Recipe
    flagged_keys: frozenset[str]  # the keys that flags gave, rather than the recipe's file
    argv: list[str]  # to run the same command on each rank


def read_invocation(arguments: argparse.Namespace, argv: list[str]) -> Invocation:
    """Load the recipe that the arguments name, with their flags over it."""
    set_library_defaults()
    flags = {name: value for name, value in vars(arguments).items() if name in KEYS}
    flags |= {name: value[0] for name, value in flags.items() if isinstance(value, list) and len(value) == 1}
    if arguments.command == "eval" and not arguments.recipe and "resume_from_checkpoint" in flags:
        flags.setdefault("model_name_or_path", str(flags["resume_from_checkpoint"]))  # a checkpoint names its own base
    recipe = load_recipe(arguments.recipe, flags)
    if arguments.recipe == "quickstart" and arguments.command != "plan" and not Path("quickstart").is_file():
        import torch

        if not torch.cuda.is_available():
            print("There is no GPU, so this is the recipe quickstart-cpu.", file=sys.stderr)
            recipe = load_recipe("quickstart-cpu", flags)
    return Invocation(recipe, frozenset(flags), argv)
