"""The `longctx` command. torch is imported only once a recipe has been read and checked."""

import argparse
import importlib.metadata
import os
import sys
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from longctx.errors import UserError
from longctx.recipe_files import KEYS, describe_type, load_recipe, shipped_recipes, unknown_key


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments, unknown = _parser().parse_known_args(argv)
        if unknown and unknown[0].startswith("--"):
            raise unknown_key(unknown[0][2:].split("=")[0])
        if unknown:
            raise UserError(f"unexpected argument {unknown[0]!r}")
        arguments.argv = list(sys.argv[1:] if argv is None else argv)
        return arguments.run(arguments)
    except (UserError, NotImplementedError, OSError) as error:
        print("longctx: error:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _run_recipe(arguments: argparse.Namespace) -> int:
    # Long rows of varying length fragment the default allocator. Read when CUDA starts.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if not sys.stderr.isatty():  # the libraries' bars would only litter a log
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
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

    if arguments.command == "plan":
        from longctx.training.plan.report import show_plan

        show_plan(recipe)
        return 0
    if arguments.command == "data":
        from longctx.training.inputs import show_data

        show_data(recipe)
        return 0

    from longctx.commands.launch import launch, needs_launching

    if needs_launching(recipe):
        return launch(recipe, arguments.argv)
    if arguments.command == "check":
        from longctx.commands.check import check

        check(recipe)
        return 0
    if arguments.command == "eval":
        from longctx.commands.eval import evaluate

        evaluate(recipe, flags)
        return 0

    from longctx.training.loop import train

    return train(recipe)


def _export(arguments: argparse.Namespace) -> int:
    from longctx.commands.export import export_checkpoint

    export_checkpoint(
        Path(arguments.checkpoint).expanduser(),
        Path(arguments.output_dir).expanduser(),
        arguments.model_name_or_path,
        overwrite=arguments.overwrite_output_dir,
        trust_remote_code=arguments.trust_remote_code,
    )
    return 0


def _list_recipes(_: argparse.Namespace) -> int:
    for name, path in shipped_recipes().items():
        summary = path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
        print(f"{name:30}{summary}")
    return 0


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
    purposes = {
        "train": "fine-tune a model",
        "plan": "show a recipe's memory and speed, without weights or a GPU",
        "data": "show what a recipe makes of its data",
        "eval": "measure held-out loss, loss by position and needle retrieval",
        "check": "show that a recipe's set-up gives the gradient of one process",
    }
    for name, purpose in purposes.items():
        usage = f"longctx {name} [RECIPE] [--key value ...]"
        _add_recipe_arguments(commands.add_parser(name, help=purpose, usage=usage, allow_abbrev=False))
    export = commands.add_parser("export", help="write the model in a checkpoint", allow_abbrev=False)
    export.set_defaults(run=_export)
    export.add_argument("checkpoint", metavar="CHECKPOINT", help="a checkpoint's folder, such as runs/x/checkpoint-500")
    for name, purpose, options in (
        ("output_dir", "where final/ and adapter/ go", {"metavar": "DIR"}),
        ("model_name_or_path", "where the run's base is, if it has moved", {"metavar": "MODEL"}),
        ("overwrite_output_dir", "replace an earlier export there", {"action": "store_true"}),
        ("trust_remote_code", KEYS["trust_remote_code"].metadata["help"], {"action": "store_true"}),
    ):
        export.add_argument(
            f"--{name}", f"--{name.replace('_', '-')}", help=purpose, required=name == "output_dir", **options
        )
    commands.add_parser("recipes", help="list the shipped recipes").set_defaults(run=_list_recipes)
    return parser


def _add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run_recipe)
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="a YAML file, or the name of a shipped recipe")
    for name, key in KEYS.items():
        kinds = (key.type, *typing.get_args(key.type))
        default = "" if key.metadata["default"] in (None, "") else f"; default {str(key.metadata['default']).lower()}"
        options: dict[str, typing.Any] = {"dest": name, "default": argparse.SUPPRESS, "metavar": "VALUE"}
        options |= (
            {"nargs": "?", "const": True}
            if bool in kinds
            else {"nargs": "+", "action": "extend"}
            if list in map(typing.get_origin, kinds)
            else {}
        )
        parser.add_argument(f"--{name}", help=f"{key.metadata['help']} ({describe_type(key.type)}{default})", **options)
        if "_" in name:
            parser.add_argument(f"--{name.replace('_', '-')}", help=argparse.SUPPRESS, **options)


def _version() -> str:
    try:
        return importlib.metadata.version("longctx")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
