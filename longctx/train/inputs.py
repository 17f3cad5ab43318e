"""A recipe's data, as its model's tokens."""

import math
import os
from typing import Any

from longctx.config import Recipe
from longctx.data import report
from longctx.data.documents import Encoder
from longctx.data.mix import Mix
from longctx.data.sources import Files, Hub, find_sources
from longctx.hf.loading import load_config
from longctx.hf.tokenizer import load_tokenizer


def load_encoder(recipe: Recipe, config: Any) -> Encoder:
    tokenizer = load_tokenizer(recipe)
    vocab_size = max(config.get_text_config().vocab_size, len(tokenizer or ()))  # the embedding grows to the tokenizer
    return Encoder(tokenizer, vocab_size, recipe.max_length, recipe.overlong)


def training_data(found: list[Files | Hub], encoder: Encoder, recipe: Recipe) -> Mix:
    rows = math.inf
    if recipe.streaming and recipe.max_steps:
        processes = recipe.num_processes or int(os.environ.get("WORLD_SIZE", 1))
        groups = max(processes // recipe.sequence_parallel_size, 1)
        rows = recipe.max_steps * recipe.per_device_train_batch_size * recipe.gradient_accumulation_steps * groups
    return Mix.read(found, encoder, recipe, rows)


def show_data(recipe: Recipe) -> None:
    """`longctx data`. It fills the cache that training reads."""
    found = find_sources(recipe)
    encoder = load_encoder(recipe, load_config(recipe, may_exceed=True))
    report.show(training_data(found, encoder, recipe), encoder)
