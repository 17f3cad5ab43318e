"""A patched model gives what the unpatched one gives on each document alone."""

import copy
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

import longctx
from longctx.hf.overrides import sole_replacement
from tests.hf.families import tiny_family
from tests.hf.models import (
    BATCHES,
    FAMILIES,
    LENGTH_DEPENDENT,
    VOCAB,
    assert_same_gradients,
    each_alone,
    gradients,
    packed,
    random_documents,
    real,
    tiny_model,
)


def assert_parity(model, stock, documents, batch):
    logits, loss, expected = each_alone(stock, documents)
    output = model(**batch, labels=batch["input_ids"])
    assert output.logits is None
    torch.testing.assert_close(output.loss, loss)
    assert_same_gradients(gradients(model, output.loss), expected)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(**batch).logits[real(batch)], logits, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("form", BATCHES)
@pytest.mark.parametrize("family", FAMILIES | LENGTH_DEPENDENT)
def test_patched(family, form):
    documents = random_documents(17, 1, 9, 13)
    assert_parity(longctx.patch(tiny_model(family)), tiny_model(family), documents, BATCHES[form](documents))


@pytest.mark.parametrize("form", BATCHES)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "phi3", "gemma3_multimodal"])
def test_attention_alone(family, form):
    longctx.register()
    documents = random_documents(17, 1, 9, 13)
    batch, model = BATCHES[form](documents), tiny_model(family, "longctx")
    logits, _, expected = each_alone(tiny_model(family), documents)
    got = model(**batch).logits[real(batch)]
    torch.testing.assert_close(got, logits, atol=3e-5, rtol=1e-4)
    targets = torch.cat([torch.cat([document[1:], torch.tensor([-100])]) for document in documents])
    assert_same_gradients(gradients(model, torch.nn.functional.cross_entropy(got, targets)), expected)


@pytest.mark.parametrize("seed", range(12))
def test_random_batches(seed):
    draw = random.Random(seed)
    family = draw.choice(list(FAMILIES))
    documents = random_documents(draw.randint(2, 200), *(draw.randint(1, 40) for _ in range(draw.randint(2, 5))))
    draw.shuffle(documents)
    batch = BATCHES[draw.choice(list(BATCHES))](documents)
    assert_parity(longctx.patch(tiny_model(family)), tiny_model(family), documents, batch)


def test_text_with_token_type_ids_on_a_multimodal_model():
    documents = random_documents(17, 9)
    batch = packed(documents) | {"token_type_ids": torch.zeros(1, 26, dtype=torch.long)}
    family = "gemma3_multimodal"
    assert_parity(longctx.patch(tiny_model(family)), tiny_model(family), documents, batch)


def test_a_deep_copy_is_patched_and_uses_its_own_weights():
    original = longctx.patch(tiny_model())
    duplicate = copy.deepcopy(original)
    for parameter in original.parameters():
        parameter.data.zero_()
    documents = random_documents(17, 9)
    assert_parity(duplicate, tiny_model(), documents, packed(documents))


def test_a_compiled_model_is_still_right():
    documents = random_documents(17, 9)
    model = longctx.patch(tiny_model())
    model.compile(backend="eager")
    assert_parity(model, tiny_model(), documents, packed(documents))


@pytest.mark.parametrize("family", ["llama", "gemma3_multimodal"])
def test_unpatch_restores_the_stock_model(family):
    model, stock = tiny_model(family), tiny_model(family)
    longctx.unpatch(longctx.patch(longctx.patch(model)))
    tokens = random_documents(20)[0][None]
    assert torch.equal(model(tokens, labels=tokens).logits, stock(tokens, labels=tokens).logits)
    assert model.config.get_text_config()._attn_implementation == "eager"
    assert not model.is_gradient_checkpointing
    assert not any("forward" in vars(module) for module in model.modules())


def test_frequencies_rounded_by_a_cast_are_rebuilt():
    model = longctx.patch(tiny_model()).to(torch.bfloat16)
    model(random_documents(5)[0][None])
    assert torch.equal(model.model.rotary_emb.inv_freq, tiny_model().model.rotary_emb.inv_freq)


GEMMA_4_BLOCKS = {
    "enable_moe_block": True, "num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 128,
    "hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": VOCAB,
}  # fmt: skip


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *(pytest.param(name, {}, id=name) for name in ("llama", "qwen3", "qwen3_moe", "phi3", "gemma3", "gemma4")),
        pytest.param("gemma4", GEMMA_4_BLOCKS, id="gemma4 with experts and an input for each layer"),
    ],
)
@pytest.mark.parametrize("offload", [False, True])
def test_bfloat16_on_a_gpu_is_as_close_to_float32_as_stock(family, changes, offload):
    shape = {"hidden_size": 512, "head_dim": 128, "intermediate_size": 1024, "initializer_range": 0.04} | changes
    shape |= {"max_position_embeddings": 4096, "sliding_window": 300} if "gemma" in family else {}
    shape |= {"global_head_dim": 512} if family == "gemma4" else {}
    documents = [document.cuda() for document in random_documents(700, 1, 333, 129)]
    _, loss, exact = each_alone(tiny_model(family, **shape).cuda(), documents)

    def in_bfloat16():
        model = tiny_model(family, **shape).cuda()
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
        return model

    def error(found):
        return torch.cat([(found[name] - exact[name]).flatten() for name in exact]).norm()

    model, batch = longctx.patch(in_bfloat16(), offload_activations=offload), packed(documents)
    got = model(**batch, labels=batch["input_ids"]).loss
    torch.testing.assert_close(got, loss, rtol=2e-3, atol=0)
    assert error(gradients(model, got)) < 2 * error(each_alone(in_bfloat16(), documents)[2])


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_loaded_model_stays_patched_through_train_and_eval(family, tmp_path):
    """`from_pretrained` may turn Hub kernels on, and transformers then replaces forwards at each change of mode."""

    def overridden(model):
        return {name for name, module in model.named_modules() if sole_replacement(module)}

    stock = tiny_model(family) if family in FAMILIES else tiny_family(family)
    stock.save_pretrained(tmp_path)
    model = longctx.patch(AutoModelForCausalLM.from_pretrained(tmp_path)).train().eval().train()
    assert overridden(model) == overridden(longctx.patch(copy.deepcopy(stock)))
    documents = random_documents(17, 1, 9, 13)
    assert_parity(model, stock, documents, packed(documents))
