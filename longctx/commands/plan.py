"""`longctx plan`: show a recipe's memory and speed, without weights or a GPU."""

from longctx.commands.invocation import Invocation
from longctx.training.plan.report import show_plan


def run(invocation: Invocation) -> int:
    show_plan(invocation.recipe)
    return 0
