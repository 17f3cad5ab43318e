"""Parsing the `longctx` command line, and dispatching it to `commands/`. torch is not imported here."""

import argparse
import importlib
import importlib.metadata
import os
import sys
import traceback
import typing
from collections.abc import Sequence
from typing import NoReturn

from longctx.commands.invocation import read_invocation
from longctx.errors import UserError
from longctx.recipe_files import KEYS, describe_type, unknown_key

_RECIPE_COMMANDS = {
    "train": "fine-tune a model",
    "plan": "show a recipe's memory and speed, without weights or a GPU",
    "data": "show what a recipe makes of its data",
    "eval": "measure held-out loss, loss by position and needle retrieval",
    "check": "show that a recipe's set-up gives the gradient of one process",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. What the user can put right is printed as one line."""
    argv = list(sys.argv[1:] if argv is None else argv)
    # Launched ranks get the same arguments and the same environment, so either reaches them.
    wants_traceback = "--traceback" in argv or os.environ.get("LONGCTX_TRACEBACK", "") not in ("", "0")
    try:
        return _dispatch(argv)
    except (UserError, NotImplementedError, OSError) as error:
        if wants_traceback:
            _print_traceback(error)
        print("longctx: error:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        if wants_traceback:
            _print_traceback(interrupt)
        return 130


def _dispatch(argv: list[str]) -> int:
    arguments, unknown = _parser().parse_known_args(argv)
    if unknown and unknown[0].startswith("--"):
        raise unknown_key(unknown[0][2:].split("=")[0])
    if unknown:
        raise UserError(f"unexpected argument {unknown[0]!r}")
    # The recipe is checked first, since importing a command takes seconds.
    request = read_invocation(arguments, argv) if arguments.command in _RECIPE_COMMANDS else arguments
    return importlib.import_module(f"longctx.commands.{arguments.command}").run(request)


def _print_traceback(error: BaseException) -> None:
    """Print the whole chain of exceptions, including those that `raise ... from None` has hidden."""
    link: BaseException | None = error
    while link is not None:
        link.__suppress_context__ = False
        link = link.__context__
    traceback.print_exception(error)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="longctx", description="Train Hugging Face language models on long documents.")
    parser.add_argument("--version", action="version", version=_version())
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's launcher adds it
    commands = parser.add_subparsers(
        dest="command", metavar="{train,plan,data,eval,export,check,recipes}", required=True
    )
    for name, purpose in _RECIPE_COMMANDS.items():
        usage = f"longctx {name} [RECIPE] [--key value ...]"
        _add_recipe_arguments(commands.add_parser(name, help=purpose, usage=usage, allow_abbrev=False))
    _add_export_arguments(commands.add_parser("export", help="write the model in a checkpoint", allow_abbrev=False))
    commands.add_parser("recipes", help="list the shipped recipes")
    for each in (parser, *commands.choices.values()):
        each.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser


def _add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="a YAML file, or the name of a shipped recipe")
    for name, key in KEYS.items():
        kinds = (key.type, *typing.get_args(key.type))
        default = "" if key.metadata["default"] in (None, "") else f"; default {str(key.metadata['default']).lower()}"
        options: dict[str, typing.Any] = {"dest": name, "default": argparse.SUPPRESS, "metavar": "VALUE"}
        if bool in kinds:
            options |= {"nargs": "?", "const": True}
        elif list in map(typing.get_origin, kinds):
            options |= {"nargs": "+", "action": "extend"}
        parser.add_argument(f"--{name}", help=f"{key.metadata['help']} ({describe_type(key.type)}{default})", **options)
        if "_" in name:
            parser.add_argument(f"--{name.replace('_', '-')}", help=argparse.SUPPRESS, **options)


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a checkpoint's folder, such as runs/x/checkpoint-500")
    flags: list[tuple[str, str, dict[str, typing.Any]]] = [
        ("output_dir", "where final/ and adapter/ go", {"metavar": "DIR", "required": True}),
        ("model_name_or_path", "where the run's base is, if it has moved", {"metavar": "MODEL"}),
        ("overwrite_output_dir", "replace an earlier export there", {"action": "store_true"}),
        ("trust_remote_code", KEYS["trust_remote_code"].metadata["help"], {"action": "store_true"}),
    ]
    for name, purpose, options in flags:
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", help=purpose, **options)


def _version() -> str:
    try:
        return importlib.metadata.version("longctx")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
