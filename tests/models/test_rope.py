import pytest
import torch
from transformers import AutoModelForCausalLM

from longctx.config import Recipe
from longctx.errors import UserError
from longctx.models.loading import load_model
from longctx.models.rope import extend_context
from longctx.models.spec import ModelSpec
from tests.hf.models import tiny_config

LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}
LONGROPE = {
    "original_max_position_embeddings": 256,
    "short_factor": [1.0] * 4,
    "long_factor": [4 ** (place / 3) for place in range(4)],
}


def extended(config, max_length=1024, **keys):
    extend_context(config, Recipe(model_name_or_path="m", dataset="d", max_length=max_length, **keys))
    return config


def frequencies(config):
    rotary = AutoModelForCausalLM.from_config(config).model.rotary_emb
    return rotary(torch.zeros(1), torch.arange(1024)[None])


@pytest.mark.parametrize("factor", [None, 4])
@pytest.mark.parametrize(
    ("kind", "others", "context"),
    [
        ("linear", {}, 1024),
        ("dynamic", {}, 256),
        ("yarn", {"original_max_position_embeddings": 256}, 1024),
        ("llama3", LLAMA3, 1024),
        ("longrope", LONGROPE, 1024),
    ],
)
def test_scaling_is_transformers_own_and_keeps_theta(kind, others, context, factor):
    config = extended(tiny_config(rope_parameters={"rope_theta": 5e4}), rope_type=kind, rope_factor=factor)
    by_hand = {"rope_type": kind, "rope_theta": 5e4, "factor": 4.0, **others}
    assert (config.rope_parameters, config.max_position_embeddings) == (by_hand, context)
    expected = tiny_config(rope_parameters=by_hand, max_position_embeddings=context)
    torch.testing.assert_close(frequencies(config), frequencies(expected), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["linear", "dynamic", "yarn", "llama3"])
def test_extending_twice_equals_extending_once(kind):
    twice = extended(extended(extended(tiny_config(), 512, rope_type=kind), 512), rope_factor=4)
    assert twice.to_dict() == extended(tiny_config(), rope_type=kind).to_dict()


def test_longrope_stretches_a_models_own_factors_or_takes_searched_ones():
    config = extended(tiny_config("longrope", max_position_embeddings=48), 384, rope_factor=32)
    assert config.rope_parameters["long_factor"] == pytest.approx([2, 6, 16, 40])
    assert (config.rope_parameters["short_factor"], config.max_position_embeddings) == ([1.0, 1.1, 1.2, 1.3], 384)
    searched = extended(tiny_config(), rope_type="longrope", rope_long_factor=[1, 2, 3, 5])
    assert searched.rope_parameters["long_factor"] == [1, 2, 3, 5]
    with pytest.raises(UserError, match="2 numbers for 4 frequencies"):
        extended(tiny_config(), rope_type="longrope", rope_long_factor=[1, 2])


@pytest.mark.parametrize("factor", [2.0, 8.0])
def test_a_released_llama3_reaches_as_far_as_its_config_says(factor):
    def released():
        rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": factor, **LLAMA3}
        return tiny_config(rope_parameters=rope, max_position_embeddings=1024)

    assert extended(released(), rope_type="llama3").to_dict() == released().to_dict()
    with pytest.raises(UserError, match="context of 1024"):
        extended(released(), 2048)
    assert extended(released(), 2048, rope_type="llama3").max_position_embeddings == 2048


def test_a_new_theta_covers_max_length():
    config = extended(tiny_config(), rope_theta=1e6)
    assert (config.rope_parameters["rope_theta"], config.max_position_embeddings) == (1e6, 1024)


def test_sliding_layers_keep_their_rope():
    config = extended(tiny_config("gemma3"), rope_type="linear")
    assert config.rope_parameters["sliding_attention"] == tiny_config("gemma3").rope_parameters["sliding_attention"]
    assert config.rope_parameters["full_attention"]["factor"] == 4


def test_a_model_without_rope():
    with pytest.raises(UserError, match="gpt2 has none"):
        extended(tiny_config("gpt2"), rope_type="yarn")


def test_frequencies_stay_float32_in_a_bfloat16_model():
    recipe = Recipe(model_name_or_path="m", dataset="d", random_init=True, dtype="bfloat16")
    model = load_model(recipe, ModelSpec(extended(tiny_config(), rope_type="yarn")), torch.device("cpu"))
    exact = AutoModelForCausalLM.from_config(extended(tiny_config(), rope_type="yarn"))
    assert torch.equal(model.model.rotary_emb.inv_freq, exact.model.rotary_emb.inv_freq)
