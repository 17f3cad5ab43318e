"""`longctx eval`: a recipe's evaluations of its trained model, without an optimizer."""

import dataclasses
import functools
from collections.abc import Container

from longctx.config import Recipe, UserError
from longctx.data import report
from longctx.data.sources import find_sources
from longctx.eval.suite import Suite, headline, write_results
from longctx.hf.generation import greedy
from longctx.hf.loading import load_config, rehearse
from longctx.train.engines import Ddp, Fsdp
from longctx.train.inputs import load_encoder
from longctx.train.output import UNFINISHED, writable_output_dir
from longctx.train.settings import resolved
from longctx.train.world import World


def evaluate(recipe: Recipe, flags: Container[str]) -> None:
    """`flags` are the keys that the command line gave, which count over what the run was trained with."""
    model_was_named = "model_name_or_path" in flags
    recipe = resolved(recipe)
    folder = writable_output_dir(recipe)
    trained = not model_was_named and (folder / "final").is_dir()
    if not model_was_named and (folder / UNFINISHED).exists():
        raise UserError(f"the run in {folder} is unfinished; finish it, or name a model with --model_name_or_path")
    changes = {key.name: key.default for key in dataclasses.fields(recipe) if key.name.startswith("lora_")}
    changes |= {"load_in_4bit": False}
    if trained:
        changes |= {"model_name_or_path": str(folder / "final"), "random_init": False}
        changes |= {
            key.name: None
            for key in dataclasses.fields(recipe)
            if key.name.startswith("rope_") and key.name not in flags
        }
    recipe = dataclasses.replace(recipe, **changes)  # type: ignore[arg-type]

    held_out = find_sources(recipe, "eval_dataset") if recipe.eval_dataset else []
    config = load_config(recipe, may_exceed=True)
    rehearse(recipe, config)
    suite = Suite(recipe, held_out, load_encoder(recipe, config))
    with World(recipe, config) as world:
        world.accelerator.print(f"Evaluating {recipe.model_name_or_path}")
        if suite.mix:
            world.accelerator.print(report.summary(suite.mix, recipe.max_length))
        engine = (Fsdp if recipe.engine in ("fsdp", "zero3") else Ddp)(recipe, config, world, trains=False)
        whole = isinstance(engine, Ddp) and recipe.sequence_parallel_size == 1
        results = suite.run(engine, functools.partial(greedy, engine.model) if whole else None)
        if world.is_main:
            rope = getattr(config.get_text_config(), "rope_parameters", None)
            about = {"model": recipe.model_name_or_path, "max_length": recipe.max_length, "rope_parameters": rope}
            write_results(about | results, folder := folder / "eval" / ("final" if trained else "base"))
            print(*(f"{name} {value:.4f}" for name, value in headline(results).items()), sep="\n")
            print(f"The results and plots are in {folder}")
        world.wait()
