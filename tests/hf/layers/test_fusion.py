import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.llama import modeling_llama

import longctx
from longctx.hf.layers.sandwich import as_sandwich_layer
from longctx_kernels.layers import pointwise
from tests.hf.models import assert_same_gradients, each_alone, random_documents, tiny_model


@pytest.fixture
def fused_calls(monkeypatch):
    calls = dict.fromkeys(["rms_norm", "rope", "gated"], 0)

    def counting(name, function):
        def counted(*args):
            calls[name] += 1
            return function(*args)

        return counted

    for name in calls:
        monkeypatch.setattr(pointwise, name, counting(name, getattr(pointwise, name)))
    return calls


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        *((family, {}, (5, 4, 2)) for family in ("llama", "mistral", "qwen2", "phi3")),
        ("qwen3", {}, (9, 4, 2)),
        ("qwen3_moe", {}, (9, 4, 0)),
        ("gpt_oss", {}, (5, 4, 0)),
        ("gemma3", {}, (13, 4, 2)),
        ("gemma3_multimodal", {}, (13, 4, 2)),
        ("gemma4", {}, (15, 4, 2)),
        ("cohere", {}, (0, 0, 2)),  # LayerNorm, and RoPE on interleaved pairs
        ("llama", {"hidden_act": "gelu"}, (5, 4, 0)),  # close to the tanh form, but not it
        ("seed_oss", {"head_dim": 8, "attention_dropout": 0.0, "residual_dropout": 0.1}, (5, 4, 0)),
    ],
)
def test_what_is_fused(fused_calls, family, changes, expected):
    model = longctx.patch(tiny_model(family, **changes)).eval()
    model(random_documents(9)[0][None])
    assert tuple(fused_calls.values()) == expected


@pytest.fixture
def fused_residuals(monkeypatch):
    """A list that gains, for each residual that a norm adds, whether a layer's scalar came with it."""
    found, rms_norm = [], pointwise.rms_norm

    def watched(x, weight, eps, offset, residual=None, scalar=None):
        found.extend([] if residual is None else [scalar is not None])
        return rms_norm(x, weight, eps, offset, residual, scalar)

    monkeypatch.setattr(pointwise, "rms_norm", watched)
    return found


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("gemma4", {}, [False, True] * 2),
        ("gemma3", {}, [False] * 4),
        ("gemma4", {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 97}, [False, False, True] * 2),
        (
            "gemma4",
            {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
            [False, False, True] * 2,
        ),
        ("olmo2", {}, []),
    ],
)
def test_which_residuals_are_fused(fused_residuals, family, changes, expected):
    documents, model = random_documents(9), longctx.patch(tiny_model(family, **changes)).eval()
    model(documents[0][None])
    assert fused_residuals == expected
    assert_same_gradients(each_alone(model, documents)[2], each_alone(tiny_model(family, **changes), documents)[2])


def test_a_layer_with_fused_residuals_is_still_checkpointed(fused_residuals):
    model, tokens = longctx.patch(tiny_model("gemma4")).train(), random_documents(9)[0][None]
    model(tokens, labels=tokens).loss.backward()
    assert fused_residuals == [False, True] * 4  # two layers, each in the forward and again in the backward


def test_a_hook_on_a_norm_sees_and_changes_what_it_does_in_the_stock_model():
    documents, models = random_documents(9), [longctx.patch(tiny_model("gemma4")), tiny_model("gemma4")]
    for model in models:
        model.model.layers[0].post_feedforward_layernorm.register_forward_hook(lambda _, inputs, out: out.tanh())
    assert_same_gradients(*(each_alone(model, documents)[2] for model in models))


@pytest.mark.parametrize("change", ["scales its residual", "renames an argument", "has dropout"])
def test_a_layer_that_only_looks_like_gemmas_is_left_alone(change):
    layer = tiny_model("gemma3").model.layers[0]

    class Changed(type(layer)):
        def forward(self, hidden_states, position_ids=None, **kwargs):
            kwargs |= {"positions" if change == "renames an argument" else "position_ids": position_ids}
            attended, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
            attended = torch.nn.functional.dropout(attended, 0.5 * (change == "has dropout"), self.training)
            hidden = hidden_states * (0.99 if change == "scales its residual" else 1)
            hidden = hidden + self.post_attention_layernorm(attended)
            return hidden + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(hidden)))

    layer.eval().__class__ = Changed
    assert as_sandwich_layer(layer) is None
    change = None
    assert as_sandwich_layer(layer) is not None


def test_other_models_and_the_random_state_are_untouched(fused_calls):
    model, rope, state = tiny_model(), modeling_llama.apply_rotary_pos_emb, torch.get_rng_state()
    longctx.patch(model)
    assert torch.equal(torch.get_rng_state(), state)
    tiny_model()(random_documents(9)[0][None])
    assert not any(fused_calls.values())
    assert modeling_llama.apply_rotary_pos_emb is rope


@pytest.mark.parametrize("settings", [{"use_rslora": True}, {"use_dora": True}, {"lora_bias": True}])
def test_every_kind_of_lora_is_exact(settings):
    def adapted():
        torch.manual_seed(0)
        model = get_peft_model(tiny_model(attention_bias=True), LoraConfig(target_modules=["q_proj"], **settings))
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        return model

    documents, model, stock = random_documents(15), longctx.patch(adapted()), adapted()
    assert_same_gradients(each_alone(model, documents)[2], each_alone(stock, documents)[2])
    with model.disable_adapter(), stock.disable_adapter():
        torch.testing.assert_close(model(documents[0][None]).logits, stock(documents[0][None]).logits)
