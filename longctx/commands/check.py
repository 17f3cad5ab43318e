"""`longctx check`: show that a recipe's set-up gives the gradient of one process."""

from longctx.commands.invocation import Invocation
from longctx.commands.launch import RankHooks, run_on_ranks
from longctx.config import Recipe


def run(invocation: Invocation) -> int:
    return run_on_ranks(invocation, _check)


def _check(recipe: Recipe) -> int:
    from longctx.training.check import check_gradient

    check_gradient(recipe, RankHooks())
    return 0
