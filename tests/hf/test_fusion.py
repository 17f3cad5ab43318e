import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.llama import modeling_llama

import longctx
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
        ("gemma3", {}, (13, 4, 2)),
        ("gemma3_multimodal", {}, (13, 4, 2)),
        ("cohere", {}, (0, 0, 2)),  # LayerNorm, and RoPE on interleaved pairs
        ("llama", {"hidden_act": "gelu"}, (5, 4, 0)),  # close to the tanh form, but not it
        ("seed_oss", {"head_dim": 8, "attention_dropout": 0.0, "residual_dropout": 0.1}, (5, 4, 0)),
    ],
)
def test_what_is_fused(fused_calls, family, changes, expected):
    model = longctx.patch(tiny_model(family, **changes)).eval()
    model(random_documents(9)[0][None])
    assert tuple(fused_calls.values()) == expected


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
