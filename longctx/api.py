"""`longctx.train`: the `longctx train` command as a Python function. torch is imported only when it is called."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

from typing_extensions import Unpack

from longctx.commands.environment import quiet_libraries, restored_environment, set_allocator_default
from longctx.commands.invocation import read_recipe
from longctx.config.keywords import RecipeKeywords
from longctx.recipe_files import KEYS
from longctx.recipe_files.paths import PATH_KEYS
from longctx.training.result import TrainResult


def train(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None, **keys: Unpack[RecipeKeywords]
) -> TrainResult:
    """Train a model, or resume a run that was stopped, as `longctx train` does.

    `recipe` is a YAML file, the name of a shipped recipe or a mapping of keys, and may be left out. The keywords
    override it; docs/keys.md lists them, and TRL's are accepted too. `dataset` and `eval_dataset` also take a
    `datasets.Dataset`. Under a launcher such as torchrun, every rank makes the same call and gets the same result.

        result = longctx.train(model_name_or_path="HuggingFaceTB/SmolLM2-135M", dataset=rows, max_length=8192)
        model = AutoModelForCausalLM.from_pretrained(result.output_dir / "final")

    A mistake in the recipe or the data raises a `ValueError` that says what to change. Ctrl-C saves a checkpoint at the
    end of the step, and then raises `KeyboardInterrupt`. The environment and signal handlers are left as they were.
    """
    if isinstance(recipe, Mapping):
        name, flags = None, {**recipe, **keys}
    else:
        name, flags = None if recipe is None else os.fspath(recipe), dict(keys)
    with restored_environment(), quiet_libraries():
        set_allocator_default()
        checked = read_recipe(name, flags, PATH_KEYS)

        from longctx.commands.train_call import train_in_program

        return train_in_program(checked)


def _signature_with_keys() -> inspect.Signature:
    """Return `train`'s signature with each key as a parameter. Notebooks complete from this, editors from the type."""
    signature = inspect.signature(train)
    recipe, others = signature.parameters.values()
    keys = [
        inspect.Parameter(name, others.KEYWORD_ONLY, default=KEYS[name].metadata["default"], annotation=hint)
        for name, hint in RecipeKeywords.__annotations__.items()
        if name in KEYS
    ]
    return signature.replace(parameters=[recipe, *keys, others])


train.__signature__ = _signature_with_keys()  # type: ignore[attr-defined]
