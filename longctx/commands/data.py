"""`longctx data`: show what a recipe makes of its data, and fill the cache that training and evaluation read."""

from longctx.commands.invocation import Invocation
from longctx.data import report
from longctx.data.mix import Mix
from longctx.models.spec import describe_model
from longctx.training.inputs import find_data, load_encoder, training_data


def run(invocation: Invocation) -> int:
    recipe = invocation.recipe
    found, held_out = find_data(recipe)
    encoder = load_encoder(*describe_model(recipe, may_exceed=True))
    mix = training_data(found, encoder, recipe)
    report.show(mix, encoder, Mix.read_held_out(held_out, encoder, recipe) if held_out else None)
    return 0
