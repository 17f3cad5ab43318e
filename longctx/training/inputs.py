"""Finding a recipe's data, and reading it as its model's tokens."""

import math
import os

from longctx.config import Recipe, as_list
from longctx.data.documents import Encoder
from longctx.data.mix import Mix
from longctx.data.rows import Reading
from longctx.data.sources import Found, Pins, find_sources
from longctx.hf.layers.rope_tables import length_dependent_from
from longctx.hf.mixers.finding import find_mixers
from longctx.hf.model_info import ModelInfo
from longctx.models.building import meta_model
from longctx.models.spec import ModelSpec
from longctx.models.tokenizer import load_tokenizer


def load_encoder(recipe: Recipe, spec: ModelSpec) -> Encoder:
    """Return what turns the recipe's rows into the model's tokens."""
    tokenizer = load_tokenizer(recipe, spec)
    vocab_size = max(spec.vocab_size, len(tokenizer or ()))  # the embedding grows to the tokenizer
    stop_ids = as_list(spec.generation_settings().get("eos_token_id")) if tokenizer and tokenizer.chat_template else []
    markup = [*as_list(recipe.add_tokens), *as_list(recipe.add_special_tokens)]
    reading = reading_of(recipe)._replace(shares_prefixes=_can_share_prefixes(recipe, spec))
    return Encoder(tokenizer, vocab_size, recipe.max_length, recipe.overlong, stop_ids, markup, reading)


def reading_of(recipe: Recipe) -> Reading:
    """Return what the recipe takes of each row."""
    return Reading(
        pairs=recipe.objective == "dpo",
        completion_only=recipe.completion_only_loss,
        assistant_only=recipe.assistant_only_loss,
        every_turn=recipe.reasoning_turns != "last",
        max_prompt_length=recipe.max_prompt_length,
        limits_each_side=recipe.max_length_counts == "longer_answer",
    )


def _can_share_prefixes(recipe: Recipe, spec: ModelSpec) -> bool:
    """Return whether the recipe allows branches, and a trunk is the same to its model whichever branch follows."""
    if not recipe.share_prefixes:
        return False
    limit = length_dependent_from(spec.config.get_text_config())
    if limit is not None and recipe.max_length > limit:  # a sequence's length chooses the frequencies for all of it
        return False
    # A model that cannot tell documents apart cannot tell branches apart either, and has been refused if it packs.
    return recipe.packing or find_mixers(ModelInfo.of(meta_model(recipe, spec))).out_of_reach is None


def find_data(recipe: Recipe, pins: Pins | None = None) -> tuple[list[Found], list[Found]]:
    """Return the datasets to train on and those to evaluate on. `pins` are those of the run to be resumed."""
    if recipe.test_split_size:  # `Mix` takes some rows of the same datasets for each
        return (found := find_sources(recipe, "dataset", pins)), found
    held_out = find_sources(recipe, "eval_dataset", pins) if recipe.eval_dataset else []
    return find_sources(recipe, "dataset", pins), held_out


def training_data(found: list[Found], encoder: Encoder, recipe: Recipe) -> Mix:
    """Read the datasets to train on: with `streaming`, only as many rows as `max_steps` will take."""
    rows = math.inf
    if recipe.streaming and recipe.max_steps:
        processes = recipe.num_processes or int(os.environ.get("WORLD_SIZE", 1))
        groups = max(processes // recipe.sequence_parallel_size, 1)
        rows = recipe.max_steps * recipe.per_device_train_batch_size * recipe.gradient_accumulation_steps * groups
    return Mix.read(found, encoder, recipe, rows)
