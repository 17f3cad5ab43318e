"""Finding a recipe's data, and reading it as its model's tokens."""

import math
import os

from longctx.config import Recipe, as_list
from longctx.data.documents import Encoder
from longctx.data.mix import Mix
from longctx.data.sources import Files, Hub, Pins, find_sources
from longctx.models.spec import ModelSpec
from longctx.models.tokenizer import load_tokenizer


def load_encoder(recipe: Recipe, spec: ModelSpec) -> Encoder:
    """Return what turns the recipe's rows into the model's tokens."""
    tokenizer = load_tokenizer(recipe, spec)
    vocab_size = max(spec.vocab_size, len(tokenizer or ()))  # the embedding grows to the tokenizer
    stop_ids = as_list(spec.generation_settings().get("eos_token_id")) if tokenizer and tokenizer.chat_template else []
    markup = [*as_list(recipe.add_tokens), *as_list(recipe.add_special_tokens)]
    return Encoder(tokenizer, vocab_size, recipe.max_length, recipe.overlong, stop_ids, markup)


def find_data(recipe: Recipe, pins: Pins | None = None) -> tuple[list[Files | Hub], list[Files | Hub]]:
    """Return the datasets to train on and those that are held out. `pins` are those of the run to be resumed."""
    held_out = find_sources(recipe, "eval_dataset", pins) if recipe.eval_dataset else []
    return find_sources(recipe, "dataset", pins), held_out


def training_data(found: list[Files | Hub], encoder: Encoder, recipe: Recipe) -> Mix:
    """Read the datasets to train on: with `streaming`, only as many rows as `max_steps` will take."""
    rows = math.inf
    if recipe.streaming and recipe.max_steps:
        processes = recipe.num_processes or int(os.environ.get("WORLD_SIZE", 1))
        groups = max(processes // recipe.sequence_parallel_size, 1)
        rows = recipe.max_steps * recipe.per_device_train_batch_size * recipe.gradient_accumulation_steps * groups
    return Mix.read(found, encoder, recipe, rows)
