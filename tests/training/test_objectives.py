"""The engines know no loss: they minimise whatever the objective gives them."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from longctx.training import loop
from longctx.training.objectives import Objective, WeightedBatch
from tests.hf.models import assert_same_gradients, tiny_model
from tests.training.runs import ONE_SGD_STEP, labelled_rows, save_model, train, weights_moved, write_rows


def last_logits_squared(forward, input_ids):
    return forward(input_ids=input_ids).logits[0, -1].square().mean()


class MeanOverDocuments(Objective):
    """Another loss than cross-entropy, with another normaliser than the number of targets."""

    def micro_batches(self, step):
        tokens = [batch.inputs["input_ids"].to(self.distributed.device) for batch in step.micro_batches]
        return [WeightedBatch({"input_ids": ids}, 1 / len(step.documents)) for ids in tokens]

    def loss(self, forward, batch):
        return last_logits_squared(forward, batch.inputs["input_ids"]) * batch.weight


def test_another_objective_gives_the_stock_models_gradient_of_its_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SftObjective", MeanOverDocuments)
    rows = labelled_rows(20, 7, 31)
    keys = {"model_name_or_path": save_model(tmp_path / "model"), "dataset": write_rows(tmp_path / "d.jsonl", rows)}
    (step,) = train(tmp_path / "run", **keys, **ONE_SGD_STEP, packing=False, gradient_accumulation_steps=3)

    stock = tiny_model()
    loss = sum(last_logits_squared(stock, torch.tensor([row["input_ids"]])) for row in rows) / len(rows)
    loss.backward()
    moved = weights_moved(stock, AutoModelForCausalLM.from_pretrained(tmp_path / "run/final"))
    gradients = {name: parameter.grad for name, parameter in stock.named_parameters()}
    assert_same_gradients({name: -change for name, change in moved.items()}, gradients, tolerance=1e-4)
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-5)
