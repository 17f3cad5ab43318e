import json
from collections import Counter

from longctx.config import Recipe
from longctx.data.documents import Encoder
from longctx.data.mix import Mix
from longctx.training.inputs import find_data, reading_of, training_data
from tests.tokenizer import character_tokenizer


def read(dataset, max_length=16, overlong="error", tokenizer=None, pins=None, held_out=False, **keys):
    recipe = Recipe(model_name_or_path="m", dataset=dataset, max_length=max_length, **keys)
    tokenizer = tokenizer or character_tokenizer()
    encoder = Encoder(tokenizer, len(tokenizer), max_length, overlong, reading=reading_of(recipe))
    training, evaluation = find_data(recipe, pins)
    return Mix.read_held_out(evaluation, encoder, recipe) if held_out else training_data(training, encoder, recipe)


def documents(mix):
    return [mix[number] for number, length in enumerate(mix.lengths) if length]


def ids(mix):
    return [document.input_ids.tolist() for document in documents(mix)]


def texts(mix, tokenizer=None):
    return [_spelled(document, tokenizer) for document in ids(mix)]


def targets(mix, tokenizer=None):
    labels = ((d.input_ids if d.labels is None else d.labels)[1:] for d in documents(mix))
    return [_spelled(own[own != -100].tolist(), tokenizer) for own in labels]


def sequences(document):
    """Return the ids and labels of a document's trunk, and of each branch after the tokens that it sees."""
    ids, labels = document.input_ids.tolist(), document.labels.tolist()
    edges, forks = [0, *document.branches[:, 0], len(ids)], [0, *document.branches[:, 1]]
    return [
        {"input_ids": ids[:fork] + ids[start:end], "labels": [-100] * fork + labels[start:end]}
        for start, end, fork in zip(edges, edges[1:], forks, strict=False)
    ]


def predictions(rows):
    """Return each target of these sequences, with a hash of all the tokens that it is predicted from."""
    found = Counter()
    for row in rows:
        context = 0
        for token, label in zip(row["input_ids"], row["labels"][1:], strict=False):
            context = hash((context, token))
            found[context, label] += label != -100
    return +found


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def _spelled(tokens, tokenizer):
    if tokenizer is not None and tokenizer.backend_tokenizer.decoder is not None:
        return tokenizer.decode(tokens)
    return "".join((tokenizer or character_tokenizer()).convert_ids_to_tokens(tokens))
