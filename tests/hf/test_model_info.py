"""A model's description agrees with the modules that transformers really builds."""

import pytest
from peft import LoraConfig, get_peft_model

from longctx.hf.mixers.finding import find_mixers
from longctx.hf.model_info import ModelInfo
from tests.hf.families import tiny_family
from tests.hf.models import tiny_model


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma4", "gpt_oss", "qwen3_moe", "gemma3_multimodal"])
def test_shapes_are_those_of_the_weights(family):
    model = tiny_model(family)
    info = ModelInfo.of(get_peft_model(model, LoraConfig(target_modules=["o_proj"])))
    assert info.model is model
    for shape, layer in zip(info.shapes, info.layers, strict=True):
        attention = layer.self_attn
        assert (shape.query_width, shape.head_dim) == (attention.q_proj.out_features, attention.head_dim)
        assert shape.key_width == attention.k_proj.out_features
        assert shape.window == getattr(attention, "sliding_window", None)
        assert bool(shape.experts_per_token) == hasattr(layer.mlp, "experts")


def test_towers_are_all_that_text_does_not_reach():
    info = ModelInfo.of(tiny_model("gemma3_multimodal"))
    assert info.towers() == ["model.vision_tower", "model.multi_modal_projector"]
    in_towers = {p for tower in info.towers() for p in info.model.get_submodule(tower).parameters()}
    assert in_towers == set(info.model.parameters()) - info.text_parameters()


def test_each_layer_has_its_own_mixers():
    def names(model):
        return [[mixer.name for mixer in mixers] for mixers in find_mixers(ModelInfo.of(model)).by_layer]

    assert names(tiny_model()) == [["attention"]] * 2
    assert names(tiny_family("falcon_h1")) == [["Mamba2", "attention"]] * 4
    assert names(tiny_family("nemotron_h")) == [["Mamba2"], [], ["attention"], []]


def test_latent_attention_has_its_own_widths():
    shape = ModelInfo.of(tiny_model("deepseek_v3")).shapes[0]
    assert (shape.query_width, shape.key_width, shape.output_width) == (4 * (16 + 8), 4 * (16 + 8), 4 * 16)
