import gc

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

import longctx
from longctx.memory import offload
from tests.hf.models import assert_same_gradients, each_alone, gradients, packed, random_documents, tiny_model
from tests.probes import attention_forwards


def with_lora(model, **settings):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False, **settings))


def loss_of(model, documents):
    batch = packed(documents)
    return model(**batch, labels=batch["input_ids"]).loss


def count_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("peft", [None, "before", "after"])
def test_each_layer_recomputes_but_attends_once(peft, reentrant, offloaded, monkeypatch):
    monkeypatch.setattr(offload, "PAGE_BYTES", 1000)
    offload.host_pool.cache_clear()
    model = with_lora(tiny_model("qwen2")) if peft == "before" else tiny_model("qwen2")
    longctx.patch(model, offload_activations=offloaded)
    model = with_lora(model) if peft == "after" else model
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    recomputed = count_calls(model.get_decoder().layers[0].mlp)
    documents = random_documents(17, 9)
    with attention_forwards() as forwards:
        got = gradients(model, loss_of(model, documents))
    assert (len(forwards), len(recomputed)) == (2, 2)
    assert (offload.host_pool(torch.device("cpu")).total_bytes > 0) == offloaded
    assert_same_gradients(
        got, each_alone(with_lora(tiny_model("qwen2")) if peft else tiny_model("qwen2"), documents)[2]
    )
    offload.host_pool.cache_clear()


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_the_last_product_of_a_layer_is_not_recomputed(lora, fp8):
    def flops(checkpointing):
        model = longctx.patch(with_lora(tiny_model(), r=1) if lora else tiny_model(), fp8_linear=fp8)
        if not checkpointing:
            model.gradient_checkpointing_disable()
        in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            loss_of(model, random_documents(16)).backward()
        return counter.get_total_flops()

    weights = {name: p.numel() for name, p in tiny_model().model.layers.named_parameters() if p.ndim == 2}
    last = sum(size for name, size in weights.items() if "down_proj" in name)
    recomputed = (flops(True) - flops(False)) / (2 * 16)
    assert recomputed == pytest.approx(sum(weights.values()) - last, abs=last / 2)


def test_checkpointing_can_be_turned_off():
    model = longctx.patch(tiny_model())
    model.gradient_checkpointing_disable()
    calls = count_calls(model.model.layers[0].mlp)
    loss_of(model, random_documents(9)).backward()
    assert len(calls) == 1


@pytest.mark.parametrize("offloaded", [False, True])
def test_two_forwards_and_a_retained_graph(offloaded):
    model = longctx.patch(tiny_model(), offload_activations=offloaded)
    documents = random_documents(13, 13)
    loss = (loss_of(model, documents[:1]) + loss_of(model, documents[1:])) / 2
    loss.backward(retain_graph=True)
    assert_same_gradients(gradients(model, loss), each_alone(tiny_model(), documents)[2])


def test_an_error_inside_a_layer_leaves_nothing_behind():
    model, documents = longctx.patch(tiny_model(), offload_activations=True), random_documents(9)
    with pytest.raises(NotImplementedError) as still_held:
        model(documents[0][None], position_bias=1)
    model.gradient_checkpointing_disable()
    assert_same_gradients(gradients(model, loss_of(model, documents)), each_alone(tiny_model(), documents)[2])
    assert "position_bias" in str(still_held.value)


def test_dropout_draws_the_same_numbers_when_recomputed():
    documents, found = random_documents(17, 9), []
    for checkpointing in (True, False):
        model = longctx.patch(with_lora(tiny_model(), lora_dropout=0.5)).train()
        if not checkpointing:
            model.gradient_checkpointing_disable()
        found.append(gradients(model, loss_of(model, documents)))
    assert_same_gradients(*found)


def test_host_pages_come_back_without_the_garbage_collector():
    offload.host_pool.cache_clear()
    model, pool = longctx.patch(tiny_model(), offload_activations=True), offload.host_pool(torch.device("cpu"))
    gc.disable()
    try:
        for _ in range(3):
            loss = loss_of(model, random_documents(9))
            assert not pool.free_pages
            loss.backward()
    finally:
        gc.enable()
    assert len(pool.free_pages) * offload.PAGE_BYTES == pool.total_bytes == 6 * offload.PAGE_BYTES


@pytest.mark.gpu
def test_a_step_offloads_only_when_memory_is_short():
    shape = {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 2048, "num_hidden_layers": 24}
    model = longctx.patch(with_lora(tiny_model(initializer_range=0.02, **shape)).to("cuda", torch.bfloat16))
    documents = [document.cuda() for document in random_documents(30000, 2768)]
    offload.host_pool.cache_clear()
    pool = offload.host_pool(documents[0].device)
    roomy = gradients(model, loss_of(model, documents))
    assert pool.total_bytes == 0

    torch.cuda.empty_cache()
    limit = torch.cuda.memory_allocated() + 4 * 2**30  # the layers keep 3 GiB, and a backward needs over 1
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        tight = gradients(model, loss_of(model, documents))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 0 < pool.total_bytes < 3 * 2**30
    assert_same_gradients(tight, roomy, tolerance=3e-2)


def test_a_recompute_leaves_nothing_in_the_dict_through_which_layers_share_k_and_v():
    model, tokens = longctx.patch(tiny_model("gemma4")).train(), random_documents(9)[0][None]
    dicts = []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: dicts.append(kwargs["shared_kv_states"]), with_kwargs=True
    )
    loss = model(tokens, labels=tokens).loss
    before = dict(dicts[0])
    loss.backward()
    assert before
    assert all(dicts[0][kind][0] is keys for kind, (keys, _) in before.items())
