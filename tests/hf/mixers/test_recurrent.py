"""Hybrid models against the unpatched model on each document alone."""

import functools
import subprocess
import sys

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import DynamicCache
from transformers.models.qwen3_5 import modeling_qwen3_5

import longctx
from longctx.hf.mixers.finding import find_mixers
from longctx.hf.mixers.recurrent.replacing import with_longctx_functions
from longctx.hf.model_info import ModelInfo
from longctx.hf.patch import apply_patch
from longctx.hf.state import PatchOptions
from longctx.memory.layer_plan import LayerPlan
from tests.hf.families import tiny_family
from tests.hf.models import (
    BATCHES,
    assert_exact,
    assert_same_step,
    each_alone,
    gradients,
    packed,
    padded,
    random_documents,
)

KINDS = {
    "qwen3_5_text": "gated delta rule", "kimi_linear": "KDA", "nemotron_h": "Mamba2", "mamba2": "Mamba2",
    "lfm2": "convolution", "mamba": "Mamba", "minimax": "recurrent layers", "zaya": "recurrent layers",
}  # fmt: skip


@pytest.fixture
def documents():
    """One token, fewer than the convolution's, and edges inside the scans' chunks of 64."""
    return random_documents(70, 1, 2, 3, 61)


@pytest.mark.parametrize("family", KINDS)
def test_every_form_of_batch(family, documents):
    model, alone = longctx.patch(tiny_family(family)), each_alone(tiny_family(family), documents)
    assert {mixer.name for mixer in find_mixers(ModelInfo.of(model)).recurrent.values()} == {KINDS[family]}
    forms = BATCHES if family == "qwen3_5_text" else ("position_ids", "gaps")
    for form in forms:
        assert_exact(model, BATCHES[form](documents), alone)
    assert_exact(model, padded(documents, "left") | {"use_cache": False}, alone)


def test_seq_idx_alone_marks_documents(documents):
    numbers = torch.cat([torch.full_like(document, number) for number, document in enumerate(documents)])
    batch = {"input_ids": torch.cat(documents)[None], "seq_idx": numbers[None].int()}
    assert_exact(longctx.patch(tiny_family("bamba")), batch, each_alone(tiny_family("bamba"), documents))


@pytest.mark.parametrize("plan", [LayerPlan(kept=2), LayerPlan(offloaded=4, mlp_tiles=3), LayerPlan(recomputed=4)])
def test_memory_plans_with_lora(plan, documents):
    def adapted():
        torch.manual_seed(1)
        return get_peft_model(
            tiny_family("qwen3_5_text"), LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )

    model = apply_patch(adapted(), PatchOptions(plan=plan))
    assert_exact(model, packed(documents), each_alone(adapted(), documents))


@pytest.mark.parametrize("family", ["qwen3_5_text", "kimi_linear", "nemotron_h", "mamba2"])
def test_generate_after_left_padding(family):
    batch = padded(random_documents(70, 3), "left")
    batch |= {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    want = tiny_family(family).eval().generate(**batch).logits
    got = longctx.patch(tiny_family(family)).eval().generate(**batch).logits
    torch.testing.assert_close(got, want, atol=2e-4, rtol=2e-4)


def test_a_cache_cannot_hold_packed_rows(documents):
    model = longctx.patch(tiny_family("qwen3_5_text")).eval()
    with pytest.raises(NotImplementedError, match="one recurrent state for each row"):
        model(**packed(documents), past_key_values=DynamicCache(config=model.config))


def test_other_models_of_the_family_are_left_alone(documents):
    before = dict(vars(modeling_qwen3_5))
    model, tokens = tiny_family("qwen3_5_text").eval(), documents[0][None]
    want = model(tokens).logits
    longctx.patch(model)(**packed(documents))
    assert all(vars(modeling_qwen3_5)[name] is value for name, value in before.items())
    assert torch.equal(longctx.unpatch(model)(tokens).logits, want)


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 32))

    def forward(self, hidden_states, cache=None, **_):
        return self.weight * hidden_states.cumsum(1) / torch.arange(1, hidden_states.shape[1] + 1)[:, None]


class RunningMeanWithoutCache(RunningMean):
    def forward(self, hidden_states, **_):
        return super().forward(hidden_states)


def with_own_mixer(kind, family="qwen3_5_text"):
    model = tiny_family(family, use_cache=False)
    model.model.layers[0].linear_attn = kind()
    return model


@pytest.mark.parametrize("kind", [RunningMean, RunningMeanWithoutCache])
def test_an_unknown_mixer_runs_on_each_document(kind, documents):
    assert_exact(longctx.patch(with_own_mixer(kind)), packed(documents), each_alone(with_own_mixer(kind), documents))


def test_a_mixer_that_cannot_be_found_is_refused_when_packed(documents):
    build = functools.partial(with_own_mixer, RunningMeanWithoutCache, "qwen3_5_moe_text")
    model = longctx.patch(build())
    with pytest.raises(NotImplementedError, match="recurrent layers that take no cache"):
        model(**packed(documents))
    with pytest.raises(NotImplementedError, match="padding inside a row"):
        model(documents[0][None, :5], attention_mask=torch.tensor([[1, 1, 0, 1, 1]]))
    assert_exact(model, padded(documents, "left"), each_alone(build(), documents))


@pytest.fixture
def changed_globals(monkeypatch):
    with_longctx_functions.cache_clear()
    yield functools.partial(monkeypatch.setattr, modeling_qwen3_5)
    with_longctx_functions.cache_clear()


def test_a_function_that_differs_under_the_same_name_is_not_replaced(changed_globals, documents):
    stock = modeling_qwen3_5.causal_conv1d_fn

    def doubled(hidden_states, weight, bias=None, activation=None, **kwargs):
        return 2 * stock(hidden_states, weight, bias, activation)

    changed_globals("causal_conv1d_fn", doubled)
    model = longctx.patch(tiny_family("qwen3_5_text"))
    assert_exact(model, packed(documents), each_alone(tiny_family("qwen3_5_text"), documents))


@pytest.mark.parametrize("by", ["device_map", "another library"])
def test_a_forward_that_was_already_wrapped_still_runs(by, documents):
    model, calls = tiny_family("qwen3_5_text"), []
    mixer = model.model.layers[0].linear_attn
    if by == "device_map":
        add_hook_to_module(mixer, AlignDevicesHook("cpu"))
    inner = mixer.forward
    mixer.forward = lambda *args, **kwargs: calls.append(1) or inner(*args, **kwargs)
    assert_exact(longctx.patch(model), packed(documents), each_alone(tiny_family("qwen3_5_text"), documents))
    assert calls


def checkpointed_by_torch(family):
    model = longctx.patch(tiny_family(family))
    model.gradient_checkpointing_disable()
    layers = ModelInfo.of(model).decoder.layers
    layers[0] = checkpoint_wrapper(layers[0])
    return model


def test_another_librarys_checkpointing_is_exact_or_refused(documents):
    batch = packed(documents) | {"labels": torch.cat(documents)[None]}
    model = checkpointed_by_torch("qwen3_5_text")
    loss = model(**batch).loss
    found = {name.replace("_checkpoint_wrapped_module.", ""): g for name, g in gradients(model, loss).items()}
    assert_same_step(loss, found, *each_alone(tiny_family("qwen3_5_text"), documents)[1:])
    with pytest.raises(NotImplementedError, match="another library is recomputing MambaMixer"):
        checkpointed_by_torch("mamba")(**batch).loss.backward()


def test_on_a_cpu_with_fla_installed():
    """transformers 5.17 would call fla's GPU kernels, which the other tests hide from it."""
    program = """
import torch, longctx, transformers
sizes = dict(hidden_size=16, intermediate_size=16, vocab_size=32, linear_key_head_dim=8, linear_value_head_dim=8)
config = transformers.AutoConfig.for_model("qwen3_5_text", num_hidden_layers=4, **sizes)
model, tokens = longctx.patch(transformers.AutoModelForCausalLM.from_config(config)), torch.arange(9)[None]
model(tokens, labels=tokens).loss.backward()
print(model.eval().generate(tokens, min_new_tokens=3, max_new_tokens=3).shape[1])
"""
    assert subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=True).stdout.strip() == b"12"
