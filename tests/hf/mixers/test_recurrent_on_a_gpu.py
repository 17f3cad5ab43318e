"""Hybrids with their published heads, in bfloat16 on the kernels, against the stock model in float32."""

import functools

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import longctx
from tests.hf.models import VOCAB, branched, each_alone, each_path_alone, gradients, packed, padded, random_documents
from tests.training.runs import labelled_rows, train, write_rows

pytestmark = pytest.mark.gpu

_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
SHAPES = {
    "qwen3_5_text": _HYBRID | {"num_attention_heads": 16, "num_key_value_heads": 4},
    "kimi_linear": _HYBRID | {"mlp_layer_types": ["dense"] * 2},
    "nemotron_h": {"hybrid_override_pattern": "M-*"},
    "lfm2": _HYBRID | {"layer_types": ["conv", "full_attention"], "num_attention_heads": 4, "num_key_value_heads": 1},
    "llama": {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 1},
}


def build(family, dtype=torch.float32):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": VOCAB, "initializer_range": 0.04}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(1)
    with torch.device("cuda"):
        config = AutoConfig.for_model(family, **sizes, **tokens, **SHAPES[family])
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # heads that remember for long, so that a leak would show
            parameter.data -= 4
        parameter.data = parameter.data.bfloat16().to(dtype)
    return model


def on_gpu(batch):
    return {name: tensor.cuda() for name, tensor in batch.items()}


def assert_as_close_as_stock(model, batch, oracle, make):
    _, loss, exact = oracle(make())

    def error(found):
        return torch.cat([(found[name] - exact[name]).flatten() for name in exact]).norm()

    got = model(**on_gpu(batch), labels=batch["input_ids"].cuda()).loss
    torch.testing.assert_close(got, loss, rtol=2e-3, atol=0)
    assert error(gradients(model, got)) < 2 * error(oracle(make(torch.bfloat16))[2])


@pytest.mark.parametrize("family", SHAPES)
def test_packed_padded_shared_and_branched(family):
    make, documents = functools.partial(build, family), [d.cuda() for d in random_documents(300, 1, 2, 133, 70)]
    model = longctx.patch(make(torch.bfloat16), offload_activations=True)
    assert_as_close_as_stock(model, packed(documents), lambda stock: each_alone(stock, documents), make)
    alike = [torch.cat([documents[0][:200], end]) for end in documents[1:]] + documents[3:]
    for rows in (documents, alike):
        assert_as_close_as_stock(model, padded(rows, "left"), functools.partial(each_alone, documents=rows), make)
    batch, paths = branched((200, (190, 40), (70, 3)), (90, (90, 70)))
    paths = [(document.cuda(), fork) for document, fork in paths]
    assert_as_close_as_stock(model, batch, lambda stock: each_path_alone(stock, paths), make)


@pytest.mark.parametrize("family", ["qwen3_5_text", "kimi_linear", "nemotron_h"])
def test_generate(family):
    batch = on_gpu(padded(random_documents(200, 3), "left"))
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    got = longctx.patch(build(family, torch.bfloat16)).eval().generate(**batch, **options)
    for row, first in enumerate((0, 197)):
        want = build(family).eval()(got.sequences[row, None, first:-1], use_cache=False).logits[0, -4:]
        assert (torch.stack(got.logits)[:, row] - want).norm() < 0.03 * want.norm()


@pytest.mark.parametrize("fp8", [False, True])
def test_lora_on_float32_weights_under_autocast(fp8):
    def adapted():
        return get_peft_model(build("qwen3_5_text"), LoraConfig(target_modules="all-linear", init_lora_weights=False))

    documents = [document.cuda() for document in random_documents(300, 1, 2, 133, 76)]
    _, _, exact = each_alone(adapted(), documents)
    model, batch = longctx.patch(adapted(), fp8_linear=fp8), packed(documents)
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(**batch, labels=batch["input_ids"]).loss
    found = gradients(model, loss)
    error, whole = (torch.cat([(k * found[name] - exact[name]).flatten() for name in exact]).norm() for k in (1, 0))
    assert error < (0.3 if fp8 else 0.05) * whole


def test_qlora_follows_lora(tmp_path):
    build("qwen3_5_text", torch.bfloat16).save_pretrained(tmp_path / "model")
    rows = write_rows(tmp_path / "rows.jsonl", labelled_rows(300, 2, 133, 70))
    keys = {"model_name_or_path": tmp_path / "model", "dataset": rows, "max_length": 512, "dtype": "bfloat16"}
    keys |= {"lora_r": 8, "learning_rate": 1e-3, "max_steps": 4, "save_final": False}
    want, got = ([s["loss"] for s in train(tmp_path / str(q), **keys, load_in_4bit=q)] for q in (False, True))
    assert got == pytest.approx(want, rel=0.05)
    assert got[0] - got[-1] == pytest.approx(want[0] - want[-1], rel=0.2)
    assert want[0] - want[-1] > 0.3
