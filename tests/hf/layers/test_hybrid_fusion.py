"""What is fused around a hybrid's scans, and that the stock model computes the same."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import longctx
from longctx.hf.layers import lora
from longctx.hf.layers.hybrid import forms
from longctx.hf.layers.hybrid.gated_attention import as_gated_attention
from longctx.hf.layers.hybrid.gated_norm import as_gated_norm
from longctx.hf.layers.hybrid.mixer import as_scan_mixer
from longctx.hf.layers.mlp import is_fused_mlp
from longctx_kernels.layers.grouped_norm import NormForm
from tests.hf.families import tiny_family
from tests.hf.models import assert_same_step, each_alone, gradients, packed, random_documents


def first(model, suffix):
    return next(module for module in model.modules() if type(module).__name__.endswith(suffix))


def mixer_of(model):
    return next(module for module in model.modules() if hasattr(module, "conv1d"))


@pytest.fixture
def whole_mixers(monkeypatch):
    """A list that gains each mixer whose whole forward runs fused."""
    ran, convolved = [], forms._convolved
    monkeypatch.setattr(forms, "_convolved", lambda module, *args: ran.append(module) or convolved(module, *args))
    return ran


def assert_exact(make):
    documents, model = random_documents(9, 1, 2), longctx.patch(make()).train()
    _, loss, expected = each_alone(make(), documents)
    batch = packed(documents)
    got = model(**batch, labels=batch["input_ids"]).loss
    assert_same_step(got, gradients(model, got), loss, expected)
    return model


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "olmo_hybrid", "kimi_linear", "nemotron_h", "bamba"])
def test_mixers_run_whole(family, whole_mixers):
    assert mixer_of(assert_exact(lambda: tiny_family(family))) in whole_mixers


@pytest.mark.parametrize("narrow", [0, 8, 10**6])
@pytest.mark.parametrize("family", ["qwen3_5_text", "kimi_linear"])
def test_projections_of_one_input_share_their_lora_passes(family, narrow, monkeypatch):
    def adapted():
        torch.manual_seed(1)
        linears = r".*(attn|mlp)\.(forget_gate\.)?\w*proj\w*"
        config = LoraConfig(target_modules=linears, init_lora_weights=False, lora_alpha=3, rank_pattern={"k_proj": 2})
        return get_peft_model(tiny_family(family), config)

    counts, together = [], lora._project_together
    monkeypatch.setattr(lora, "NARROW", narrow)
    monkeypatch.setattr(lora, "_project_together", lambda x, layers: counts.append(len(layers)) or together(x, layers))
    assert_exact(adapted)
    assert set(counts) == ({2, 3, 4} if family == "qwen3_5_text" else {2, 6})


def test_a_hook_on_a_projection_or_on_the_forget_gate_still_runs():
    def hooked():
        torch.manual_seed(1)
        config = LoraConfig(target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False)
        model = get_peft_model(tiny_family("kimi_linear"), config)
        mixers = [module for module in model.modules() if hasattr(module, "conv1d")]
        mixers[0].v_proj.register_forward_hook(lambda _, inputs, out: out.tanh())
        mixers[1].forget_gate.register_forward_hook(lambda _, inputs, out: out / 9)
        return model

    assert_exact(hooked)


def test_a_mixer_that_only_looks_like_a_known_one_is_left_alone():
    mixer = mixer_of(tiny_family("qwen3_5_text"))
    assert as_scan_mixer(mixer) is not None
    mixer.activation = "gelu"
    assert as_scan_mixer(mixer) is None
    assert as_scan_mixer(mixer_of(tiny_family("falcon_h1"))) is None  # it has multipliers of its own


@pytest.mark.parametrize(
    ("family", "changes", "form"),
    [
        ("qwen3_5_text", {}, {}),
        ("kimi_linear", {}, {"activation": "sigmoid"}),
        ("nemotron_h", {"n_groups": 2}, {"groups": 2, "gate_first": True}),
        ("mamba2", {}, {"gate_first": True}),
    ],
)
def test_each_gated_norm_is_recognised(family, changes, form):
    norm = first(tiny_family(family, **changes), "RMSNormGated")
    fused = as_gated_norm(norm)
    assert fused.form == NormForm(norm.variance_epsilon, **form)
    x, gate = torch.randn(2, 1, 3, len(norm.weight)).bfloat16()  # beside a float32 weight, the families differ
    torch.testing.assert_close(fused(norm, norm.forward, x, gate), norm(x, gate), atol=0.02, rtol=0.02)


def test_only_attention_with_that_very_gate_is_fused():
    attention = first(tiny_family("qwen3_5_text"), "Attention")
    assert as_gated_attention(attention) is not None
    assert as_gated_attention(first(tiny_family("qwen3"), "Attention")) is None  # the same children, and no gate
    attention.extra = nn.Identity()
    assert as_gated_attention(attention) is None


def test_an_mlp_with_a_squared_relu_is_fused():
    model = assert_exact(lambda: tiny_family("arcee"))
    assert is_fused_mlp(first(model, "MLP"))
