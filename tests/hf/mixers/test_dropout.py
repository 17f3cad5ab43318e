"""Models with attention dropout."""

import json

import pytest
import torch

import longctx
from longctx.cli import main
from tests.hf.models import assert_same_gradients, gradients, packed, random_documents, tiny_model
from tests.training.runs import flags, read_metrics


def gpt2(**changes):
    return tiny_model("gpt2", **{"attn_pdrop": 0.4, "resid_pdrop": 0.0, "embd_pdrop": 0.0} | changes).train()


def test_the_gradient_is_that_of_the_dropped_forward_with_and_without_checkpointing():
    batch = packed(random_documents(17, 9))
    model = longctx.patch(gpt2().double())

    def loss():
        torch.manual_seed(3)
        return model(**batch).logits.square().mean()

    recomputed = gradients(model, loss())
    model.gradient_checkpointing_disable()
    assert_same_gradients(recomputed, gradients(model, loss()), 1e-10)
    name, ends = "transformer.h.0.attn.c_attn.weight", []
    weight = model.get_parameter(name).data
    direction = torch.randn_like(weight)
    for step in (1e-6, -2e-6):
        weight += step * direction
        ends.append(loss().item())
    assert (ends[0] - ends[1]) / 2e-6 == pytest.approx((recomputed[name] * direction).sum().item(), rel=1e-5)


@torch.no_grad()
def test_logits_vary_as_the_stock_models_do():
    rows = random_documents(12)[0].expand(2000, -1)
    got, want = (model(rows).logits for model in (longctx.patch(gpt2()), gpt2()))
    assert (got.mean(0) - want.mean(0)).norm() < 0.05 * want.std(0).norm()
    assert (got.std(0).norm() / want.std(0).norm()).item() == pytest.approx(1, abs=0.02)
    torch.testing.assert_close(longctx.patch(gpt2()).eval()(rows[:1]).logits, gpt2().eval()(rows[:1]).logits)


def test_gpt2_passes_the_check_and_trains(tmp_path):
    gpt2(attn_pdrop=0.1, resid_pdrop=0.1).save_pretrained(tmp_path / "gpt2")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": random_documents(60)[0].tolist()}))
    keys = {"model_name_or_path": tmp_path / "gpt2", "max_length": 64}
    assert main(["check", *flags(**keys)]) == 0
    keys |= {"dataset": tmp_path / "rows.jsonl", "output_dir": tmp_path / "run", "max_steps": 20, "learning_rate": 1e-2}
    assert main(["train", *flags(**keys)]) == 0
    first, *_, last = read_metrics(tmp_path / "run")
    assert last["loss"] < 0.6 * first["loss"]
