"""Fitting a model's embedding and head to its tokenizer and its data."""

import copy
import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longctx.config import Recipe, as_list
from longctx.hf.layers.token_rows import DELTAS
from longctx.hf.model_info import ModelInfo
from longctx.models.adapter import SavedAdapter
from longctx.models.building import meta_model, stock_name
from longctx.models.lora import make_trainable
from longctx.models.spec import ModelSpec, TokenRows, torch_dtype
from longctx.models.weights.base import open_base

# Rows are compared in a few random directions. Two count as one if they are this much nearer than rows usually are.
_DIRECTIONS, _NEAR = 16, 0.03
_ROWS_AT_ONCE = 1024
_TOKENS_NAMED = 8


class Vocabulary(NamedTuple):
    """What a run decides about its tokens when it starts. Its checkpoints record it, and a resumed run keeps it."""

    size: int
    token_rows: TokenRows = TokenRows()


def choose_vocabulary(
    recipe: Recipe, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase | None, inputs: np.ndarray, targets: np.ndarray
) -> Vocabulary:
    """Return the size that holds the tokenizer and, under LoRA, the rows that must train for the data to be learnt.

    Args:
        recipe, spec, tokenizer: the run's.
        inputs, targets: the distinct tokens that the data holds, and those among them that it trains.
    """
    size = vocabulary_size(recipe, spec, tokenizer)
    if recipe.lora_r is None or recipe.random_init:
        return Vocabulary(size)

    spec = with_vocabulary(recipe, spec, Vocabulary(size))
    base, info = open_base(recipe, spec), ModelInfo.of(make_trainable(meta_model(recipe, spec), recipe, spec))
    adapter = SavedAdapter(spec.adapter, base.model) if spec.adapter else None
    added = [*as_list(recipe.add_tokens), *as_list(recipe.add_special_tokens)]
    new = {*(tokenizer.convert_tokens_to_ids(added) if tokenizer else ()), *range(spec.base_vocab_size, size)}

    def untrained(module: nn.Module, used: np.ndarray) -> tuple[int, ...]:
        if not (isinstance(module, nn.Embedding) or type(module) is nn.Linear):  # the adapter trains every row of it
            return ()
        path = info.path_of(module)
        trained_before = adapter.rows[path][0] if adapter and path in adapter.rows else ()
        shared = shared_rows(base.read(f"{path}.weight"), torch.from_numpy(used.astype(np.int64)))
        return tuple(sorted({*shared, *trained_before, *new.intersection(used.tolist())}))

    if info.is_tied:
        rows = untrained(info.embedding, inputs)
        return Vocabulary(size, TokenRows(rows, rows))
    return Vocabulary(size, TokenRows(untrained(info.embedding, inputs), untrained(info.head, targets)))


def vocabulary_size(recipe: Recipe, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase | None) -> int:
    """Return the size of the model's vocabulary, or of its adapter's, grown to hold the tokenizer."""
    model = meta_model(recipe, spec)
    size = (spec.adapter and SavedAdapter(spec.adapter, model).vocab_size) or spec.vocab_size
    # A model may read more tokens than it writes, as Llama 3.2 Vision reads its image token.
    read_only = max(len(model.get_input_embeddings().weight) - spec.vocab_size, 0)
    return len(tokenizer) if tokenizer and len(tokenizer) > size + read_only else size


def with_vocabulary(recipe: Recipe, spec: ModelSpec, vocabulary: Vocabulary) -> ModelSpec:
    """Return the model with that vocabulary. This opens the weights, and settles what only they show."""
    config = copy.deepcopy(spec.config)
    text = config.get_text_config()
    for part in {id(config): config, id(text): text}.values():
        for key in ("vocab_size", "vocab_size_per_layer_input"):  # Gemma's layers have an embedding of their own
            if vars(part).get(key) == spec.vocab_size:
                setattr(part, key, vocabulary.size)
    spec = dataclasses.replace(spec, config=config, token_rows=vocabulary.token_rows)
    if recipe.random_init:
        return spec
    base = open_base(recipe, spec)
    names = [f"{path}.weight" for path in base.info.vocabulary_paths()]
    stored_twice = base.info.is_tied and all(name in base.conversions for name in names)
    if stored_twice and not torch.equal(*map(base.read, names)):  # transformers then ignores the config, too
        config.tie_word_embeddings = text.tie_word_embeddings = False
    return SavedAdapter(spec.adapter, base.model).fitted(spec, base.model) if spec.adapter else spec


def adapter_weights(recipe: Recipe, spec: ModelSpec) -> dict[str, Tensor]:
    """Return the weights of the adapter that a run continues, in float32, by their names in the model that trains."""
    if spec.adapter is None:
        return {}
    base, without_rows = open_base(recipe, spec), dataclasses.replace(spec, token_rows=TokenRows())
    adapter = SavedAdapter(spec.adapter, base.model)
    weights = adapter.parameters(make_trainable(meta_model(recipe, spec), recipe, without_rows), spec.vocab_size)
    model = make_trainable(meta_model(recipe, spec), recipe, spec)
    for name, parameter in model.named_parameters():
        if name.endswith(DELTAS):
            path, weights[name] = stock_name(name.removesuffix(f".{DELTAS}")), torch.zeros(parameter.shape)
            if path in adapter.rows:
                tokens, values = adapter.rows[path]
                slots = [trained_tokens(base.model, path, spec).index(token) for token in tokens]
                weights[name][slots] = values.float() - base.read(f"{path}.weight")[tokens].to(torch_dtype(recipe))
    return weights


def trained_tokens(model: PreTrainedModel, path: str, spec: ModelSpec) -> tuple[int, ...]:
    """Return the tokens whose rows train in the embedding or the head at `path` of the stock `model`."""
    is_embedding = model.get_submodule(path) is model.get_input_embeddings()
    return spec.token_rows.inputs if is_embedding else spec.token_rows.outputs


def shared_rows(matrix: Tensor, tokens: Tensor) -> list[int]:
    """Return those of `tokens` whose row is all but the same as another's, as rows that were never trained are.

    LoRA cannot tell such tokens apart: they look the same to it, and whatever raises the logit of one raises all.
    """
    directions = torch.randn(matrix.shape[1], _DIRECTIONS, generator=torch.Generator().manual_seed(0))
    points = torch.cat([part.float() @ directions for part in matrix.split(_ROWS_AT_ONCE)])
    points -= points.mean(0)
    radius = _NEAR * points.norm(dim=1).median()
    # Sorted along one direction, a token's candidates are a short run of the rows.
    along, order = points[:, 0].sort()
    tokens, shared = tokens[tokens < len(matrix)], []
    for some in tokens[points[tokens, 0].argsort()].split(_ROWS_AT_ONCE // 4) if len(tokens) else ():
        first = int(torch.searchsorted(along, points[some[0], 0] - radius))
        last = int(torch.searchsorted(along, points[some[-1], 0] + radius, right=True))
        twins = (torch.cdist(points[some], points[order[first:last]]) <= radius).sum(1) > 1
        shared += some[twins].tolist()
    return shared


def describe_vocabulary(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase | None) -> list[str]:
    """Return a line for each thing that the run does about its tokens."""
    lines = []
    if spec.vocab_size > spec.base_vocab_size:
        lines.append(f"The embedding grows from {spec.base_vocab_size:,} to {spec.vocab_size:,} rows.")
    if tokens := sorted({*spec.token_rows.inputs, *spec.token_rows.outputs}):
        names = tokenizer.convert_ids_to_tokens(tokens[:_TOKENS_NAMED]) if tokenizer else tokens[:_TOKENS_NAMED]
        more = f" and {len(tokens) - len(names):,} more" if len(tokens) > len(names) else ""
        listed = ", ".join(map(repr, names)) + more
        lines.append(f"The base has not learnt {listed}, so their rows of the embedding or head train beside LoRA.")
    return lines
