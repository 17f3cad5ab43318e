"""A training run, from top to bottom. Whatever can be checked is checked before the weights load."""

import sys
from dataclasses import dataclass
from pathlib import Path

from longctx.config import Recipe
from longctx.data import report
from longctx.data.steps import Steps
from longctx.errors import UserError
from longctx.eval.suite import EvalSuite, summary_metrics, write_results
from longctx.hf.model_info import ModelInfo
from longctx.models.export.exporter import Exporter
from longctx.models.flops import ModelFlops
from longctx.models.loading import dry_run
from longctx.models.spec import describe_model
from longctx.training.checkpoint.compatibility import run_identity
from longctx.training.checkpoint.manager import CheckpointManager
from longctx.training.checkpoint.request import pins_to_resume
from longctx.training.engines import Engine, engine_class
from longctx.training.export import export_from_engine
from longctx.training.inputs import find_data, load_encoder, training_data
from longctx.training.model_setup import set_up_model
from longctx.training.objectives import Objective, SftObjective
from longctx.training.optimizer import learning_rate_schedule
from longctx.training.plan.training import TrainingPlan
from longctx.training.reporting.metrics import Metrics, StepTimer
from longctx.training.reporting.progress import progress_display, say
from longctx.training.reporting.trackers import Trackers
from longctx.training.run_folder import RunFolder
from longctx.training.runtime.distributed import DistributedContext
from longctx.training.runtime.hooks import ProcessHooks, StopReason
from longctx.training.runtime.settings import resolve_recipe
from longctx.training.runtime.stopping import SaveAndStopPolicy
from longctx.training.scoring import EngineScorer


@dataclass(frozen=True)
class TrainResult:
    """How a call of `train` ended. Every rank gets the same one."""

    output_dir: Path
    metrics: list[Metrics]  # the objects of metrics.jsonl, including the steps before a resume
    stop_reason: StopReason | None  # why the run saved a checkpoint and stopped before its last step

    @property
    def finished(self) -> bool:
        return self.stop_reason is None


def train(recipe: Recipe, hooks: ProcessHooks | None = None) -> TrainResult:
    """Run a recipe, or resume it, as one of its ranks.

    It edits no environment variable, installs no signal handler, never exits, and destroys a process group only if it
    made that group. A caller that wants signals to stop the run passes them on through `hooks`.
    """
    recipe, hooks = resolve_recipe(recipe), hooks or ProcessHooks()
    policy = SaveAndStopPolicy(recipe, hooks)
    with RunFolder(recipe) as folder, Trackers(recipe) as trackers:
        found, held_out = find_data(recipe, pins_to_resume(recipe, folder))
        recipe, spec = describe_model(recipe)
        meta_model = dry_run(recipe, spec)
        flops, plan = ModelFlops(ModelInfo.of(meta_model)), TrainingPlan(recipe, spec, meta_model)

        # The ranks join before any slow reading, which the timeout for joining would otherwise have to cover.
        with DistributedContext(recipe, spec.config, hooks) as distributed:
            if distributed.is_main:
                folder.check_exports(has_adapter=recipe.lora_r is not None)
            encoder = load_encoder(recipe, spec)
            suite = EvalSuite(recipe, held_out, encoder) if held_out or recipe.eval_steps else None
            mix = training_data(found, encoder, recipe)
            steps = Steps(mix, recipe, distributed.parallel.data_rank, distributed.parallel.data_size)
            distributed.print(*_introduction(recipe, steps, suite, distributed))

            identity = run_identity(recipe, spec.config, steps, held_out)
            checkpoints = CheckpointManager(recipe, folder, distributed, identity)
            evaluated = _evaluated_steps(recipe, checkpoints.resumed_step, len(steps)) if suite else set()
            if distributed.is_main:
                folder.check_steps(range(checkpoints.resumed_step + 1, len(steps) + 1), evaluated)

            layer_plan, vocabulary = plan.for_all_ranks(distributed), checkpoints.vocabulary(spec)
            exporter, initial_weights = set_up_model(recipe, spec, encoder, mix, vocabulary, distributed)
            engine = engine_class(recipe)(recipe, exporter.spec, distributed, layer_plan)
            if initial_weights and not checkpoints.resumed_step:
                engine.set_weights(initial_weights)
            checkpoints.restore(engine)

            objective = SftObjective(distributed)
            run = _Run(engine, objective, steps, suite, evaluated, exporter, checkpoints, folder, trackers)
            if (stop_reason := run.take_steps(policy, flops)) is None:
                run.finish()
            metrics = distributed.broadcast(folder.read_metrics() if distributed.is_main else [])
            distributed.barrier()  # a torchrun whose ranks have left gives up on the others, and may take the store
    return TrainResult(folder.path, metrics, stop_reason)


@dataclass
class _Run:
    """A run that is set up, and ready for its next step."""

    engine: Engine
    objective: Objective
    steps: Steps
    suite: EvalSuite | None
    evaluated_steps: set[int]
    exporter: Exporter
    checkpoints: CheckpointManager
    folder: RunFolder
    trackers: Trackers

    def take_steps(self, policy: SaveAndStopPolicy, flops: ModelFlops) -> StopReason | None:
        """Take the remaining steps, and return why the run stopped before the last one, if it did."""
        engine, distributed = self.engine, self.engine.distributed
        resumed_step, last_step = self.checkpoints.resumed_step, len(self.steps)
        policy.on_train_begin()
        learning_rate = learning_rate_schedule(engine.recipe, last_step)
        timer = StepTimer(flops, distributed.device, distributed.world_size)
        with progress_display(last_step, distributed.is_main) as show:
            for step in self.steps.after(resumed_step):
                metrics: Metrics = {"step": step.number}
                metrics |= engine.train_step(step, self.objective, learning_rate(step.number - 1))
                metrics |= timer.measure(step)
                if distributed.is_main and step.number == resumed_step + 1:
                    self.checkpoints.rewind_folder()  # only now that a step has succeeded
                    self.trackers.start(self.folder.path, self.checkpoints.run_id, resumed_step)
                if self.suite and step.number in self.evaluated_steps:
                    with timer.paused():
                        metrics |= self._evaluate(self.suite, step.number)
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

    def finish(self) -> None:
        """Export the model, and mark the run as finished."""
        is_main = self.engine.distributed.is_main
        if is_main and self.checkpoints.resumed_step == len(self.steps):  # only the export was left
            self.checkpoints.rewind_folder()
        if self.engine.recipe.save_final:
            export_from_engine(self.exporter, self.engine, self.folder, self.checkpoints, len(self.steps))
        if is_main:
            self.folder.finish()

    def _evaluate(self, suite: EvalSuite, step: int) -> dict[str, float]:
        results = suite.run(EngineScorer(self.engine))
        if self.engine.distributed.is_main:
            try:
                write_results({"step": step} | results, self.folder.path / "eval" / f"step-{step}")
            except (OSError, UserError) as error:  # not worth losing the steps since the last checkpoint
                print(f"longctx: cannot write this evaluation's files: {error}", file=sys.stderr)
        return summary_metrics(results)


def _introduction(recipe: Recipe, steps: Steps, suite: EvalSuite | None, distributed: DistributedContext) -> list[str]:
    lines = [f"{report.summary(steps.mix, recipe.max_length)}; {len(steps):,} steps"]
    if suite and suite.mix:
        lines.append(f"Held out: {report.summary(suite.mix, recipe.max_length)}")
    if distributed.world_size > 1:
        lines.append(f"engine {recipe.engine}, {distributed.parallel}")
    return lines


def _evaluated_steps(recipe: Recipe, resumed_step: int, last_step: int) -> set[int]:
    every = recipe.eval_steps or last_step
    return {step for step in (*range(every, last_step, every), last_step) if step > resumed_step}
