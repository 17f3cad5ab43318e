"""The private names in `longctx._compat.experts` and `longctx._compat.peft` still do what longctx needs."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from longctx._compat.experts import interface_activation, post_norm_of
from longctx._compat.peft import lora_a_takes_the_input
from tests.hf.models import tiny_model


def test_the_activation_is_the_one_between_the_projections():
    experts, x = tiny_model("qwen3_moe").model.layers[0].mlp.experts, torch.randn(3, 32)
    expected = interface_activation(experts)(x @ experts.gate_up_proj[0].T) @ experts.down_proj[0].T
    torch.testing.assert_close(experts(x, torch.zeros(3, 1).long(), torch.ones(3, 1)), expected)
    assert post_norm_of(experts) is None


@pytest.mark.parametrize(("family", "inner"), [("qwen3_moe", 16), ("gpt_oss", 48)])
def test_which_of_loras_matrices_takes_the_input(family, inner):
    model = tiny_model(family)
    get_peft_model(model, LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]))
    wrapper = model.model.layers[0].mlp.experts
    assert lora_a_takes_the_input(wrapper, wrapper.base_layer.is_transposed) == (
        wrapper.lora_A["default"].in_features == inner
    )
