import json

from longctx.config import Recipe
from longctx.data.documents import Encoder
from longctx.data.sources import find_sources
from longctx.training.inputs import training_data
from tests.tokenizer import character_tokenizer


def read(dataset, max_length=16, overlong="error", tokenizer=None, pins=None, **keys):
    recipe = Recipe(model_name_or_path="m", dataset=dataset, max_length=max_length, **keys)
    tokenizer = tokenizer or character_tokenizer()
    return training_data(
        find_sources(recipe, pins=pins), Encoder(tokenizer, len(tokenizer), max_length, overlong), recipe
    )


def documents(mix):
    return [mix[number] for number, length in enumerate(mix.lengths) if length]


def ids(mix):
    return [document.input_ids.tolist() for document in documents(mix)]


def texts(mix, tokenizer=None):
    return [_spelled(document, tokenizer) for document in ids(mix)]


def targets(mix, tokenizer=None):
    labels = ((d.input_ids if d.labels is None else d.labels)[1:] for d in documents(mix))
    return [_spelled(own[own != -100].tolist(), tokenizer) for own in labels]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def _spelled(tokens, tokenizer):
    if tokenizer is not None and tokenizer.backend_tokenizer.decoder is not None:
        return tokenizer.decode(tokens)
    return "".join((tokenizer or character_tokenizer()).convert_ids_to_tokens(tokens))
