"""Running `longctx train` on tiny models."""

import json

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from longctx.cli import main
from longctx.training import loop
from tests.hf.models import assert_same_gradients, tiny_model
from tests.probes import attention_forwards
from tests.tokenizer import character_tokenizer

ONE_SGD_STEP = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1}
ENGINES = ["ddp", "fsdp", pytest.param("zero1", marks=pytest.mark.slow), "zero2", "zero3"]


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


def run_commands(commands):
    """Run each (command, keys, number of attention forwards or None), in the ranks' process group if there is one."""
    for command, keys, forwards_expected in commands:
        with attention_forwards() as forwards:
            assert main([command, *flags(**{"max_length": 64, "dtype": "float32"} | keys)]) == 0
        assert forwards_expected in (None, len(forwards))
        if dist.is_initialized():
            dist.barrier()


def logits_after_training(monkeypatch, tokens):
    """A list to which each run appends its model's logits, just before it exports that model."""
    logits, export = [], loop.export_from_engine

    def remembering(exporter, engine, *rest):
        with torch.no_grad():
            logits.append(engine.model.eval()(tokens.to(engine.distributed.device)).logits.float().cpu())
        export(exporter, engine, *rest)

    monkeypatch.setattr(loop, "export_from_engine", remembering)
    return logits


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


def assert_took_the_large_batchs_step(run, rows, family="llama"):
    (metrics,) = read_metrics(run)
    stock = tiny_model(family)
    loss, targets, gradients = one_large_batch(stock, rows)
    moved = weights_moved(stock, AutoModelForCausalLM.from_pretrained(run / "final"))
    assert_same_gradients({name: -moved[name] for name in gradients}, gradients, tolerance=1e-4)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    assert metrics["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(gradients.values()).item(), rel=1e-5)
    assert (metrics["tokens"], metrics["target_tokens"]) == (sum(len(row["labels"]) for row in rows), targets)
