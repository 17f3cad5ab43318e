"""`longctx recipes`: list the shipped recipes."""

import argparse

from longctx.recipe_files import shipped_recipes


def run(_arguments: argparse.Namespace) -> int:
    for name, path in shipped_recipes().items():
        summary = path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
        print(f"{name:30}{summary}")
    return 0
