"""`longctx eval`: run a recipe's evaluations on a model, a checkpoint or an adapter."""

import functools

from longctx.commands.invocation import Invocation
from longctx.commands.launch import RankHooks, run_on_ranks
from longctx.config import Recipe


def run(invocation: Invocation) -> int:
    return run_on_ranks(invocation, functools.partial(_evaluate, flagged_keys=invocation.flagged_keys))


def _evaluate(recipe: Recipe, flagged_keys: frozenset[str]) -> int:
    from longctx.training.evaluation import evaluate

    evaluate(recipe, flagged_keys, RankHooks())
    return 0
