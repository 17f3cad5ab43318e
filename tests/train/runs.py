"""Running `longctx train` on tiny models."""

import json

import torch

from longctx.cli import main
from tests.hf.models import tiny_model
from tests.tokenizer import character_tokenizer


def save_model(folder, family="llama", tokenizer=True, **changes):
    tiny_model(family, **{"vocab_size": 97} | changes).save_pretrained(folder)
    if tokenizer:
        character_tokenizer().save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def flags(**keys):
    return [text for key, value in keys.items() for text in (f"--{key}", str(value))]


def train(output_dir, **keys):
    assert main(["train", *flags(output_dir=output_dir, **{"max_length": 64, "dtype": "float32"} | keys)]) == 0
    return read_metrics(output_dir)


def read_metrics(output_dir):
    return [json.loads(line) for line in (output_dir / "metrics.jsonl").read_text().splitlines()]


def weights_moved(before, after):
    return {name: after.get_parameter(name).detach() - p.detach() for name, p in before.named_parameters()}


def labelled_rows(*lengths):
    """Rows of input_ids in which about a third of the labels are ignored."""
    rows = []
    for length in lengths:
        ids = torch.randint(3, 96, (length,))
        labels = ids.masked_fill(torch.rand(length) < 0.3, -100)
        labels[-1] = ids[-1]
        rows.append({"input_ids": ids.tolist(), "labels": labels.tolist()})
    return rows


def one_large_batch(model, rows):
    """The oracle: the stock model on each document alone, and the mean over all their targets."""
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    alone = ({name: torch.tensor([values]) for name, values in row.items()} for row in rows)
    loss = sum(model(**inputs, num_items_in_batch=targets).loss for inputs in alone)
    loss.backward()
    return loss.item(), targets, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
