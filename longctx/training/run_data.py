"""A run's data, read and laid out in steps, with its evaluations."""

from dataclasses import dataclass

from longctx.config import Recipe
from longctx.data import report
from longctx.data.documents import Encoder
from longctx.data.sources import Found
from longctx.data.steps import Steps
from longctx.errors import UserError
from longctx.eval.suite import EvalSuite
from longctx.models.spec import ModelSpec
from longctx.training.checkpoint.compatibility import Identity, run_identity
from longctx.training.inputs import load_encoder, training_data
from longctx.training.runtime.distributed import DistributedContext
from longctx.training.runtime.stopping import steps_between


@dataclass(frozen=True)
class RunData:
    """What a run trains on and evaluates, in which steps, and the identity that this gives it."""

    encoder: Encoder
    steps: Steps
    suite: EvalSuite | None
    evaluated_steps: set[int]
    identity: Identity

    @staticmethod
    def read(
        recipe: Recipe,
        spec: ModelSpec,
        found: list[Found],
        held_out: list[Found],
        distributed: DistributedContext,
    ) -> "RunData":
        """Read the data, and print what it holds. All ranks call it."""
        encoder = load_encoder(recipe, spec)
        evaluates = recipe.eval_strategy != "no" and (held_out or recipe.eval_steps or recipe.eval_strategy)
        suite = EvalSuite(recipe, held_out, encoder) if evaluates else None
        mix = training_data(found, encoder, recipe)
        if len(set(distributed.gather(mix.digest()))) > 1:  # each rank reads a dataset from Python by itself
            raise UserError("the ranks read different data; give every rank the same dataset, and seed any shuffle")
        steps = Steps(mix, recipe, distributed.parallel.data_rank, distributed.parallel.data_size)
        distributed.print(*_introduction(recipe, steps, suite, distributed))

        last_step = len(steps)
        every = steps_between(recipe.eval_strategy, recipe.eval_steps, steps.per_epoch, last_step) or last_step
        evaluated = {*range(every, last_step, every), last_step} if suite else set()
        return RunData(encoder, steps, suite, evaluated, run_identity(recipe, spec.config, steps, held_out))


def _introduction(recipe: Recipe, steps: Steps, suite: EvalSuite | None, distributed: DistributedContext) -> list[str]:
    lines = [f"{report.summary(steps.mix, recipe.row_length)}; {len(steps):,} steps"]
    if suite and suite.mix:
        lines.append(f"Held out: {report.summary(suite.mix, recipe.row_length)}")
    if distributed.world_size > 1:
        lines.append(f"engine {recipe.engine}, {distributed.parallel}")
    return lines
