"""A training run, from top to bottom. Whatever can be checked is checked before the weights load."""

import sys

from longctx.config import Recipe
from longctx.data import report
from longctx.data.steps import Steps
from longctx.errors import UserError
from longctx.eval.suite import Suite, headline, write_results
from longctx.hf.model_info import ModelInfo
from longctx.models.flops import ModelFlops
from longctx.models.loading import dry_run
from longctx.models.spec import describe_model
from longctx.training.checkpoint.compatibility import identity, pins_to_resume
from longctx.training.checkpoint.manager import Checkpoints
from longctx.training.engines import Engine, engine_class
from longctx.training.inputs import find_data, load_encoder, training_data
from longctx.training.model_setup import export_from_engine, set_up_model
from longctx.training.optimizer import schedule
from longctx.training.plan.training import TrainingPlan
from longctx.training.reporting.metrics import Meter
from longctx.training.reporting.progress import progress_display, say
from longctx.training.reporting.trackers import Trackers
from longctx.training.run_folder import RunFolder
from longctx.training.runtime.distributed import World
from longctx.training.runtime.settings import resolved
from longctx.training.runtime.stopping import Stopper


def train(recipe: Recipe) -> int:
    """Run a recipe, or resume it, and return the exit status."""
    recipe = resolved(recipe)
    with Stopper(recipe) as stopper, RunFolder(recipe) as folder, Trackers(recipe) as trackers:
        found, held_out = find_data(recipe, pins_to_resume(recipe, folder.checkpoints().values(), folder.is_unfinished))
        recipe, spec = describe_model(recipe)
        weightless = dry_run(recipe, spec)
        flops, plan = ModelFlops(ModelInfo.of(weightless)), TrainingPlan(recipe, spec, weightless)

        with World(recipe, spec.config) as world:  # joined before any slow reading, which no time-out then covers
            if world.is_main:
                folder.check_exports(has_adapter=recipe.lora_r is not None)
            encoder = load_encoder(recipe, spec)
            suite = Suite(recipe, held_out, encoder) if held_out or recipe.eval_steps else None
            mix = training_data(found, encoder, recipe)
            steps = Steps(mix, recipe, world.parallel.data_rank, world.parallel.data_size)
            world.accelerator.print(_introduction(recipe, steps, suite, world))
            checkpoints = Checkpoints(recipe, folder, world, identity(recipe, spec.config, steps, held_out))
            evaluated = _evaluated_steps(recipe, checkpoints.done, len(steps)) if suite else set()
            if world.is_main:
                folder.check_steps(range(checkpoints.done + 1, len(steps) + 1), evaluated)
            layers = plan.agreed(world)
            exporter, initial_weights = set_up_model(recipe, spec, encoder, mix, checkpoints.vocabulary(spec), world)
            engine = engine_class(recipe)(recipe, exporter.spec, world, layers)
            if initial_weights and not checkpoints.done:
                engine.set_weights(initial_weights)
            checkpoints.restore(engine)

            stopper.training_begins()
            learning_rate, meter = schedule(recipe, len(steps)), Meter(flops, world.device, world.size)
            with progress_display(len(steps), world.is_main) as show:
                for step in steps.after(checkpoints.done):
                    metrics = {"step": step.number, **engine.take(step, learning_rate(step.number - 1))}
                    metrics |= meter.lap(step)
                    if world.is_main and step.number == checkpoints.done + 1:
                        checkpoints.rewind_folder()  # only now that a step has succeeded
                        trackers.start(folder.path, checkpoints.run_id, checkpoints.done)
                    if suite and step.number in evaluated:
                        with meter.paused():
                            metrics |= _evaluate(suite, engine, folder, step.number)
                    if world.is_main:
                        folder.log(metrics)
                        trackers.log(metrics)
                        show(metrics)
                    verdict = stopper.after(step.number, world)
                    if verdict.save:
                        with meter.paused():
                            checkpoints.save(step.number, engine, exporter)
                    if verdict.stop and step.number < len(steps):
                        if world.is_main:
                            say(f"Saved {folder.checkpoint(step.number)}; the same command goes on.")
                        return verdict.status

            if world.is_main and checkpoints.done == len(steps):  # only the export was left
                checkpoints.rewind_folder()
            if recipe.save_final:
                export_from_engine(exporter, engine, folder, checkpoints, len(steps))
            if world.is_main:
                folder.finish()
            world.wait()  # a torchrun whose ranks have left gives up on the others, and may take the store with it
    return 0


def _introduction(recipe: Recipe, steps: Steps, suite: Suite | None, world: World) -> str:
    lines = [f"{report.summary(steps.mix, recipe.max_length)}; {len(steps):,} steps"]
    if suite and suite.mix:
        lines.append(f"Held out: {report.summary(suite.mix, recipe.max_length)}")
    if world.size > 1:
        lines.append(f"engine {recipe.engine}, {world.parallel}")
    return "\n".join(lines)


def _evaluated_steps(recipe: Recipe, done: int, last: int) -> set[int]:
    every = recipe.eval_steps or last
    return {step for step in (*range(every, last, every), last) if step > done}


def _evaluate(suite: Suite, engine: Engine, folder: RunFolder, step: int) -> dict[str, float]:
    results = suite.run(engine)
    if engine.world.is_main:
        try:
            write_results({"step": step} | results, folder.path / "eval" / f"step-{step}")
        except (OSError, UserError) as error:  # not worth the steps since the last checkpoint
            print(f"longctx: cannot write this evaluation's files: {error}", file=sys.stderr)
    return headline(results)
