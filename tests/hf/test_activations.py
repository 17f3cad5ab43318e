"""The memory and FLOPs that are counted for Gemma 4, whose layers differ in size."""

import pytest

import longctx
from longctx.hf.activations import activation_costs
from longctx.hf.model_info import ModelInfo
from longctx.memory.layer_plan import LayerPlan
from longctx.models.flops import ModelFlops
from tests.hf.models import tiny_model


def test_each_layer_offloads_its_own_attention_result():
    info = ModelInfo.of(longctx.patch(tiny_model("gemma4")))
    costs = activation_costs(info, info.layers, tokens=100, size=2, head_trains=False)
    sliding, both = (costs.on_host(LayerPlan(offloaded=count)) - count * costs.unfilled for count in (1, 2))
    layer_input, lse = 100 * 32 * 2, 100 * 4 * 4
    assert sliding == pytest.approx(layer_input + 100 * 4 * 8 * 2 + lse)
    assert both - sliding == pytest.approx(layer_input + 100 * 4 * 16 * 2 + lse)


def test_neither_unused_experts_nor_the_table_of_layer_inputs_count_as_flops():
    def per_token(**changes):
        shape = {"enable_moe_block": True, "top_k_experts": 2, "moe_intermediate_size": 8, "num_experts": 4}
        shape |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 97}
        return ModelFlops(ModelInfo.of(tiny_model("gemma4", **shape | changes))).per_token

    routers = 2 * 4 * (32 + 1)  # in two layers, four more rows and scales
    assert per_token(vocab_size_per_layer_input=970) == pytest.approx(per_token())
    assert per_token(num_experts=8) == pytest.approx(per_token() + 6 * routers)
