"""Parsing the `longctx` command line, and dispatching it to `commands/`. torch is not imported here."""

import argparse
import importlib
import importlib.metadata
import os
import re
import shutil
import sys
import traceback
import typing
from collections.abc import Sequence
from typing import Any, NoReturn

from longctx.commands.environment import quiet_libraries
from longctx.commands.invocation import read_invocation
from longctx.errors import RecipeError, UserError
from longctx.recipe_files import KEYS
from longctx.recipe_files.foreign import TRL_KEYS
from longctx.recipe_files.reference import key_help

_RECIPE_COMMANDS = {
    "train": "fine-tune a model",
    "plan": "show a recipe's memory and speed, without weights or a GPU",
    "data": "show what a recipe makes of its data",
    "eval": "measure held-out loss, loss by position and needle retrieval",
    "check": "show that a recipe's set-up gives the gradient of one process",
}
_OWN_FLAGS = ("--help", "--version", "--traceback", "--config", "--local_rank", "--local-rank")
_KEY = "key:"  # in front of a recipe's keys in argparse's namespace, where other names are taken


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Each thing that the user can put right is printed as one line."""
    argv = list(sys.argv[1:] if argv is None else argv)
    # Launched ranks get the same arguments and the same environment, so either reaches them.
    wants_traceback = "--traceback" in argv or os.environ.get("LONGCTX_TRACEBACK", "") not in ("", "0")
    try:
        with quiet_libraries():
            return _dispatch(argv)
    except (UserError, NotImplementedError, OSError) as error:
        if wants_traceback:
            _print_traceback(error)
        message = str(error) if isinstance(error, RecipeError) else " ".join(str(error).split())
        print("longctx: error:", message, file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        if wants_traceback:
            _print_traceback(interrupt)
        return 130


def _dispatch(argv: list[str]) -> int:
    arguments = _parser(argv).parse_args(argv)
    request: object = arguments
    if arguments.command in _RECIPE_COMMANDS:  # the recipe is checked first, since importing a command takes seconds
        if arguments.recipe and arguments.config:
            raise UserError(f"{arguments.recipe} and --config both name a recipe; give one")
        request = read_invocation(arguments.command, arguments.recipe or arguments.config, _flags(arguments), argv)
    return importlib.import_module(f"longctx.commands.{arguments.command}").run(request)


def _flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the recipe's keys that flags gave. A flag with no value is true, and one with several is a list."""
    flags = {name.removeprefix(_KEY): value for name, value in vars(arguments).items() if name.startswith(_KEY)}
    for name, value in flags.items():
        if isinstance(value, list) and len(value) < 2:
            flags[name] = value[0] if value else True
    return flags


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


def _parser(argv: list[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="longctx", description="Train Hugging Face language models on long documents.")
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(
        dest="command", metavar="{train,plan,data,eval,export,check,recipes}", required=True
    )
    width = max(shutil.get_terminal_size((120, 0)).columns, 60)
    for name, purpose in _RECIPE_COMMANDS.items():
        command = commands.add_parser(
            name,
            help=purpose,
            usage=f"longctx {name} [RECIPE] [--key value ...]",
            description=f"{purpose[0].upper()}{purpose[1:]}. Flags override the recipe's keys. Defaults are in [ ].",
            epilog=f"{key_help(name, width)}\n\nOther commands' keys, and TRL's, are accepted too: see docs/keys.md.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        _add_recipe_arguments(command, argv)
    _add_export_arguments(commands.add_parser("export", help="write the model in a checkpoint", allow_abbrev=False))
    commands.add_parser("recipes", help="list the shipped recipes")
    for each in (parser, *commands.choices.values()):
        each.add_argument("--traceback", action="store_true", help="show where an error came from")
        each.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # some launchers add it
    return parser


def _add_recipe_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Accept every flag in `argv`. Those that are no key are reported later, with the recipe's other problems."""
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="a YAML file, or the name of a shipped recipe")
    parser.add_argument("--config", help=argparse.SUPPRESS)  # TRL's way to name the recipe
    matches = (re.match(r"(--\w[\w.-]*)(=|$)", argument) for argument in argv)
    for flag in {match[1] for match in matches if match}.difference(_OWN_FLAGS):
        name, options = _flag_options(flag[2:].replace("-", "_"))
        parser.add_argument(flag, dest=_KEY + name, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **options)


def _flag_options(name: str) -> tuple[str, dict[str, Any]]:
    """Return the key that a flag sets, and how argparse is to read its values."""
    if name not in TRL_KEYS and name.startswith("no_") and name[3:] in (*KEYS, *TRL_KEYS):  # transformers' negation
        return name[3:], {"action": "store_const", "const": False}
    if name not in KEYS:
        return name, {"nargs": "*"}
    kinds = (KEYS[name].type, *typing.get_args(KEYS[name].type))
    if bool in kinds:
        return name, {"nargs": "?", "const": True}
    return name, {"nargs": "+", "action": "extend"} if list in map(typing.get_origin, kinds) else {}


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a checkpoint's folder, such as runs/x/checkpoint-500")
    flags: list[tuple[str, str, dict[str, Any]]] = [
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
