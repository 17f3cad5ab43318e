"""A training run, from top to bottom. Whatever can be checked is checked before the weights load."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from longctx.config import Recipe
from longctx.errors import UserError
from longctx.eval.suite import EvalSuite, summary_metrics, write_results
from longctx.hf.model_info import ModelInfo
from longctx.models.export.exporter import Exporter
from longctx.models.flops import ModelFlops
from longctx.models.loading import dry_run
from longctx.models.spec import describe_model
from longctx.training.checkpoint.compatibility import with_run_defaults
from longctx.training.checkpoint.manager import CheckpointManager
from longctx.training.checkpoint.request import checkpoint_to_resume
from longctx.training.checkpoint.saved_model import as_trained
from longctx.training.dpo import start_dpo
from longctx.training.engines import Engine, engine_class
from longctx.training.export import export_from_engine
from longctx.training.inputs import find_data
from longctx.training.model_setup import set_up_model
from longctx.training.objectives import Objective, SftObjective
from longctx.training.optimizer import learning_rate_schedule
from longctx.training.plan.training import TrainingPlan
from longctx.training.reporting.metrics import Metrics, StepTimer
from longctx.training.reporting.progress import progress_display, say
from longctx.training.reporting.publishing import Publisher
from longctx.training.reporting.summary import plot_loss, show_summary
from longctx.training.reporting.trackers import Trackers
from longctx.training.result import TrainResult
from longctx.training.run_data import RunData
from longctx.training.run_folder import RunFolder, read_metrics
from longctx.training.runtime.distributed import DistributedContext
from longctx.training.runtime.hooks import ProcessHooks, StopReason
from longctx.training.runtime.settings import resolve_recipe
from longctx.training.runtime.stopping import SaveAndStopPolicy
from longctx.training.scoring import EngineScorer


def train(recipe: Recipe, hooks: ProcessHooks | None = None) -> TrainResult:
    """Run a recipe, or resume it, as one of its ranks.

    It edits no environment variable, installs no signal handler, never exits, and destroys a process group only if it
    made that group. A caller that wants signals to stop the run passes them on through `hooks`.
    """
    recipe, hooks = resolve_recipe(recipe), hooks or ProcessHooks()
    policy = SaveAndStopPolicy(recipe, hooks)
    with RunFolder(recipe) as folder, Trackers(recipe) as trackers:
        recipe, spec = describe_model(recipe)
        resumed = checkpoint_to_resume(recipe, folder)
        spec = as_trained(recipe, spec, *resumed) if resumed else spec
        then = resumed.manifest["identity"] if resumed else None
        as_new, recipe = with_run_defaults(recipe, None), with_run_defaults(recipe, then)
        sources = find_data(recipe, then and then.get("hub_revisions"))
        meta_model = dry_run(recipe, spec)
        flops, plan = ModelFlops(ModelInfo.of(meta_model)), TrainingPlan(recipe, spec, meta_model)

        # The ranks join before any slow reading, which the timeout for joining would otherwise have to cover.
        with DistributedContext(recipe, spec.config, hooks) as distributed:
            if distributed.is_main:
                folder.check_exports(recipe.lora_r is not None, trackers.names)
            data = RunData.read(recipe, spec, *sources, distributed)
            checkpoints = CheckpointManager(recipe, folder, distributed, data.identity)
            if recipe != as_new and not checkpoints.resumed_step:  # that checkpoint is damaged, or of other data
                recipe, data = as_new, RunData.read(as_new, spec, *find_data(as_new), distributed)
                checkpoints = CheckpointManager(recipe, folder, distributed, data.identity)
            learning_rate = learning_rate_schedule(recipe, len(data.steps))
            if distributed.is_main:
                folder.check_steps(range(checkpoints.resumed_step + 1, len(data.steps) + 1), data.evaluated_steps)

            layer_plan, vocabulary = plan.for_all_ranks(distributed), checkpoints.vocabulary(spec)
            exporter, initial_weights = set_up_model(
                recipe, spec, data.encoder, data.steps.mix, vocabulary, distributed
            )
            publisher = Publisher(recipe, spec, sources[0]) if recipe.push_to_hub and distributed.is_main else None
            engine = engine_class(recipe)(recipe, exporter.spec, distributed, layer_plan)
            if initial_weights and (recipe.objective == "dpo" or not checkpoints.resumed_step):
                engine.set_weights(initial_weights)
            objective: Objective = SftObjective(distributed)
            if recipe.objective == "dpo":  # its reference is the model as it is before a checkpoint is restored
                objective = start_dpo(engine, data.steps, data.suite.mix if data.suite else None, checkpoints)
            checkpoints.restore(engine)

            run = _Run(engine, objective, data, exporter, checkpoints, folder, trackers)
            if (stop_reason := run.take_steps(policy, learning_rate, flops)) is None:
                run.finish(publisher)
            metrics = distributed.broadcast(read_metrics(folder.path) if distributed.is_main else [])
            distributed.barrier()  # a torchrun whose ranks have left gives up on the others, and may take the store
    return TrainResult(folder.path, metrics, stop_reason)


@dataclass
class _Run:
    """A run that is set up, and ready for its next step."""

    engine: Engine
    objective: Objective
    data: RunData
    exporter: Exporter
    checkpoints: CheckpointManager
    folder: RunFolder
    trackers: Trackers

    def take_steps(
        self, policy: SaveAndStopPolicy, learning_rate: Callable[[int], float], flops: ModelFlops
    ) -> StopReason | None:
        """Take the remaining steps, and return why the run stopped before the last one, if it did."""
        engine, distributed = self.engine, self.engine.distributed
        resumed_step, last_step = self.checkpoints.resumed_step, len(self.data.steps)
        policy.on_train_begin(self.data.steps.per_epoch, last_step)
        timer = StepTimer(flops, distributed.device, distributed.world_size)
        with progress_display(last_step, distributed.is_main) as show:
            for step in self.data.steps.after(resumed_step):
                metrics: Metrics = {"step": step.number}
                metrics |= engine.train_step(step, self.objective, learning_rate(step.number - 1))
                metrics |= self.objective.step_metrics() | timer.measure(step)
                if distributed.is_main and step.number == resumed_step + 1:
                    self.checkpoints.rewind_folder()  # only now that a step has succeeded
                    self.trackers.start(engine.recipe, self.folder.path, self.checkpoints.run_id, resumed_step)
                if self.data.suite and step.number in self.data.evaluated_steps:
                    with timer.paused():
                        metrics |= self._evaluate(self.data.suite, step.number)
                if distributed.is_main:
                    self.folder.log(metrics)
                    self.trackers.log(metrics)
                    show(metrics)
                decision = policy.after_step(step.number, distributed)
                if decision.save:
                    with timer.paused():
                        self.checkpoints.save(step.number, engine, self.exporter)
                if decision.stop_reason and step.number < last_step:
                    if distributed.is_main:
                        say(f"Saved {self.folder.checkpoint(step.number)}; run the same command to resume.")
                    return decision.stop_reason
        return None

    def finish(self, publisher: Publisher | None) -> None:
        """Export the model, mark the run as finished, and then show and upload its result."""
        is_main, last_step = self.engine.distributed.is_main, len(self.data.steps)
        if is_main and self.checkpoints.resumed_step == last_step:  # only the export was left
            self.checkpoints.rewind_folder()
        if self.engine.recipe.save_final:
            export_from_engine(self.exporter, self.engine, self.folder, self.checkpoints, last_step)
        if not is_main:
            return
        self.folder.finish()
        metrics, newest = read_metrics(self.folder.path), next(iter(self.folder.checkpoints().values()), None)
        plot = plot_loss(metrics)
        show_summary(self.engine.recipe, self.folder.path, metrics, plot, newest)
        if publisher:
            say(f"The model is uploaded to {publisher.push(metrics, plot)}")

    def _evaluate(self, suite: EvalSuite, step: int) -> dict[str, float]:
        results = suite.run(EngineScorer(self.engine, self.objective))
        if self.engine.distributed.is_main:
            try:
                write_results({"step": step} | results, self.folder.path / "eval" / f"step-{step}")
            except (OSError, UserError) as error:  # not worth losing the steps since the last checkpoint
                print(f"longctx: cannot write this evaluation's files: {error}", file=sys.stderr)
        return summary_metrics(results)
