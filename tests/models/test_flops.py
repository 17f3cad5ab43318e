"""The FLOPs of a model's matrices, against those that PyTorch counts as the stock model runs."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from longctx.config import Recipe
from longctx.hf.model_info import ModelInfo
from longctx.models.flops import ModelFlops
from longctx.models.lora import make_trainable
from longctx.models.spec import ModelSpec
from tests.hf.families import tiny_family
from tests.hf.models import tiny_model


@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "gpt_oss", "qwen3_5_moe_text", "nemotron_h", "zamba2"])
def test_a_forward_multiplies_by_each_weight_that_a_token_uses(family):
    model, tokens = tiny_family(family), torch.randint(3, 90, (1, 24))
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(input_ids=tokens, use_cache=False)
    counted = counter.get_flop_counts()["Global"]
    flops = ModelFlops(ModelInfo.of(model))
    forward = flops.dense.forward + flops.experts.forward + flops.head.forward
    # Attention and the scans multiply in batches. Norms, biases and convolutions count here, and not there.
    assert 24 * forward == pytest.approx(counted[torch.ops.aten.mm] + counted.get(torch.ops.aten.addmm, 0), rel=0.1)
    assert flops.per_token == pytest.approx(3 * forward)


def test_a_token_uses_the_adapters_of_its_own_experts_only():
    def experts(count):
        stock = tiny_model("qwen3_moe", num_experts=count)
        model = make_trainable(stock, Recipe(model_name_or_path="tiny", lora_r=3), ModelSpec(stock.config))
        return ModelFlops(ModelInfo.of(model)).experts

    uses, frozen, adapters = 2 * 2, 3 * 32 * 16, 3 * (32 + 32) + 3 * (16 + 32)  # two experts in each of two layers
    assert experts(4) == experts(16) == (uses * 2 * (frozen + adapters), uses * (2 * frozen + 4 * adapters))


def test_a_model_without_attention_costs_the_same_for_each_token():
    flops = ModelFlops(ModelInfo.of(tiny_family("mamba2")))
    assert flops(np.array([100])) == pytest.approx(flops(np.array([60, 40])))
    assert flops(np.array([100])) > 100 * flops.per_token
