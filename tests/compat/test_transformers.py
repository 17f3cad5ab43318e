"""What longctx/_compat/transformers.py relies on. A failure here means that transformers has changed."""

import os
import threading

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from safetensors.torch import load_file
from transformers import masking_utils

from longctx._compat import transformers as compat
from longctx.models.weights.stored import LazyTensor
from tests.hf.families import tiny_family
from tests.hf.models import tiny_model


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3_multimodal"])  # fused on loading, and renamed
def test_conversions_give_what_from_pretrained_does(tmp_path, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    stored, converted = load_file(tmp_path / "model.safetensors"), {}
    for conversion in compat.find_conversions(model, [*stored, "mtp.weight"]):
        converted |= conversion(stored)
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    torch.testing.assert_close(converted, parameters, atol=0, rtol=0)
    assert compat.as_saved(model, parameters).keys() == stored.keys()


def test_from_pretrained_reads_lazy_tensors_one_at_a_time():
    model, threads = tiny_model(), set()

    def lazy(tensor):
        return LazyTensor(tensor.shape, tensor.dtype, lambda: threads.add(threading.current_thread()) or tensor)

    before, weights = dict(os.environ), {name: lazy(tensor) for name, tensor in model.state_dict().items()}
    with compat.sequential_loading():
        loaded = type(model).from_pretrained(None, config=model.config, state_dict=weights, dtype=torch.float32)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert threads == {threading.current_thread()}
    assert dict(os.environ) == before


def test_skip_lists_match_prefixes_and_last_names():
    patterns = ["lm_head", "model.layers.1.mlp"]
    assert compat.is_skipped("model.layers.1.mlp.up_proj", patterns)
    assert not compat.is_skipped("model.layers.0.mlp.up_proj", patterns)


def test_the_attributes_that_patch_sets_are_read():
    model, tokens, calls = tiny_model().train(), torch.tensor([[3, 4]]), []
    setattr(model.config, compat.ATTENTION_IMPLEMENTATION, "sdpa")
    assert compat.attention_implementation(model.config) == "sdpa"
    layer = model.model.layers[0]
    layer.gradient_checkpointing = True
    setattr(layer, compat.CHECKPOINT_FUNCTION, lambda run, *args: calls.append(run.keywords) or run(*args))
    setattr(model, compat.LOSS_FUNCTION, lambda **_: torch.tensor(7.0))
    assert model(tokens, labels=tokens, use_cache=False).loss == 7
    assert len(calls) == 1


def test_what_models_say_of_themselves():
    assert compat.uses_attention_interface(tiny_model())
    assert not compat.uses_attention_interface(tiny_family("bloom"))
    mamba = tiny_family("mamba")
    assert compat.is_stateful(mamba) or "linear_attention" in mamba.config.layer_types
    assert not compat.is_stateful(tiny_model())
    assert compat.is_dispatched(add_hook_to_module(torch.nn.Identity(), AlignDevicesHook()))


def test_weights_are_drawn_again_only_once_marked():
    model = tiny_model()
    before = model.lm_head.weight.clone()
    model.initialize_weights()
    assert torch.equal(model.lm_head.weight, before)
    compat.mark_uninitialized(model)
    model.initialize_weights()
    assert not torch.equal(model.lm_head.weight, before)


def test_mask_functions_are_read():
    assert compat.read_mask_function(masking_utils.causal_mask_function) == (True, None, None)
    assert compat.read_mask_function(masking_utils.sliding_window_causal_mask_function(5)) == (True, 5, None)
    assert compat.read_mask_function(masking_utils.chunked_causal_mask_function(4, None)) == (True, None, 4)
    with pytest.raises(NotImplementedError, match="mask function"):
        compat.read_mask_function(masking_utils.and_masks(masking_utils.causal_mask_function, lambda *_: True))
