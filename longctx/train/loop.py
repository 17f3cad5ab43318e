"""A training run, from top to bottom. Whatever can be checked is checked before the weights load."""

import signal

from longctx.config import Recipe
from longctx.data import report
from longctx.data.sources import find_sources
from longctx.data.steps import Steps
from longctx.hf.export import export
from longctx.hf.flops import ModelFlops
from longctx.hf.loading import load_config, rehearse
from longctx.train.checkpoints import Checkpoints
from longctx.train.continuity import identity
from longctx.train.engines import engine_class
from longctx.train.inputs import load_encoder, training_data
from longctx.train.metrics import Meter
from longctx.train.optimizer import schedule
from longctx.train.output import RunFolder
from longctx.train.progress import progress_display
from longctx.train.settings import resolved
from longctx.train.stopping import Stopper
from longctx.train.world import World


def train(recipe: Recipe) -> int:
    """Returns the exit status."""
    recipe = resolved(recipe)
    with Stopper(recipe) as stopper, RunFolder(recipe) as folder:
        found = find_sources(recipe)
        config = load_config(recipe)
        flops = ModelFlops(rehearse(recipe, config))
        encoder = load_encoder(recipe, config)
        mix = training_data(found, encoder, recipe)

        with World(recipe, config) as world:
            steps = Steps(mix, recipe, world.parallel.data_rank, world.parallel.data_size)
            world.accelerator.print(f"{report.summary(mix, recipe.max_length)}; {len(steps):,} steps")
            if world.size > 1:
                world.accelerator.print(f"engine {recipe.engine}, {world.parallel}")
            checkpoints = Checkpoints(recipe, folder, world, identity(recipe, config, steps))
            engine = engine_class(recipe)(recipe, config, world)
            checkpoints.restore(engine)
            if world.is_main and checkpoints.done:
                checkpoints.rewind_folder()

            stopper.training_begins()
            learning_rate, meter = schedule(recipe, len(steps)), Meter(flops, world.device, world.size)
            with progress_display(len(steps), world.is_main) as show:
                for step in steps.after(checkpoints.done):
                    metrics = {"step": step.number, **engine.take(step, learning_rate(step.number - 1))}
                    metrics |= meter.lap(step)
                    if world.is_main:
                        if step.number == 1:  # only now is a run that this one overwrites given up
                            checkpoints.rewind_folder()
                        folder.log(metrics)
                        show(metrics)
                    verdict = stopper.after(step.number, world)
                    if verdict.save:
                        checkpoints.save(step.number, engine)
                        meter.restart()
                    if verdict.stop and step.number < len(steps):
                        world.accelerator.print(f"Saved {folder.checkpoint(step.number)}; the same command goes on.")
                        return 128 + signal.SIGTERM if verdict.terminated else 0

            if recipe.save_final and (model := engine.whole_model()) is not None:
                stop_token = encoder.chat.stop_token if any(corpus.has_chat for corpus in mix.corpora) else None
                export(model, encoder.tokenizer, engine.dtype, folder.path, stop_token)
                print(f"The trained model is in {folder.path / 'final'}")
            if world.is_main:
                folder.finish()
    return 0
