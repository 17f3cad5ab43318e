"""A training run, from top to bottom. Whatever can be checked is checked before the weights load."""

from longctx.config import Recipe
from longctx.data import report
from longctx.data.sources import find_sources
from longctx.data.steps import Steps
from longctx.hf.export import export
from longctx.hf.flops import ModelFlops
from longctx.hf.loading import load_config, rehearse
from longctx.train.engines import engine_class
from longctx.train.inputs import load_encoder, training_data
from longctx.train.metrics import Meter
from longctx.train.output import RunFolder
from longctx.train.progress import progress_display
from longctx.train.settings import resolved
from longctx.train.world import World


def train(recipe: Recipe) -> None:
    recipe = resolved(recipe)
    folder = RunFolder(recipe)
    found = find_sources(recipe)
    config = load_config(recipe)
    flops = ModelFlops(rehearse(recipe, config))
    encoder = load_encoder(recipe, config)
    mix = training_data(found, encoder, recipe)

    world = World(recipe, config)
    with world.failing_together():
        steps = Steps(mix, recipe, world.parallel.data_rank, world.parallel.data_size)
        world.accelerator.print(f"{report.summary(mix, recipe.max_length)}; {len(steps):,} steps")
        if world.size > 1:
            world.accelerator.print(f"engine {recipe.engine}, {world.parallel}")
        engine = engine_class(recipe)(recipe, config, world, len(steps))

        with progress_display(len(steps), world.is_main) as show:
            meter = Meter(flops, world.device, world.size)
            for step in steps:
                metrics = {"step": step.number, **engine.take(step), **meter.lap(step)}
                if world.is_main:
                    folder.log(recipe, metrics)
                    show(metrics)

        if recipe.save_final and (model := engine.whole_model()) is not None:
            stop_token = encoder.chat.stop_token if any(corpus.has_chat for corpus in mix.corpora) else None
            export(model, encoder.tokenizer, engine.dtype, folder.path, stop_token)
            print(f"The trained model is in {folder.path / 'final'}")
    world.leave()
