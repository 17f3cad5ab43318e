"""`fp8_attention` and `fp8_linear` in a patched model."""

import dataclasses

import pytest
import torch
from peft import LoraConfig, get_peft_model

import longctx
from longctx.hf.layers.fp8_products import fp8_linear
from tests.hf.models import each_alone, gradients, packed, random_documents, tiny_model

BOTH = {"fp8_attention": True, "fp8_linear": True}


def with_lora(model):
    torch.manual_seed(2)
    return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))


def step(model, documents):
    batch = packed(documents)
    loss = model.train()(**batch, labels=batch["input_ids"]).loss
    return loss.detach(), gradients(model, loss)


def distance(got, want):
    assert got.keys() == want.keys()
    norm = torch.nn.utils.get_total_norm
    return (norm([got[name].float().cpu() - want[name] for name in want]) / norm(list(want.values()))).item()


@pytest.mark.parametrize("key", BOTH)
@pytest.mark.parametrize("lora", [None, "before", "after"])
def test_a_step_is_rounded_and_near_the_stock_one(key, lora):
    documents, stock, model = random_documents(40, 1, 23), *(tiny_model("qwen2", initializer_range=0.05) for _ in "ab")
    _, loss, expected = each_alone(with_lora(stock) if lora else stock, documents)
    model = longctx.patch(with_lora(model) if lora == "before" else model, **{key: True})
    got = step(with_lora(model) if lora == "after" else model, documents)
    assert got[0].item() == pytest.approx(loss.item(), rel=0.01)
    assert 1e-3 < distance(got[1], expected) < 0.15


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [False, True])
def test_on_a_gpu(lora):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "initializer_range": 0.02}
    stock, model = (with_lora(tiny_model(**sizes)) if lora else tiny_model(**sizes) for _ in "ab")
    model = longctx.patch(model.to("cuda", torch.bfloat16), **BOTH)
    for lengths in ((200, 1, 130), (77,)):
        documents = random_documents(*lengths)
        _, loss, expected = each_alone(stock, documents)
        got = step(model, [document.cuda() for document in documents])
        assert got[0].item() == pytest.approx(loss.item(), rel=0.01)
        assert 0.02 < distance(got[1], expected) < 0.15


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_linear_layer_is_torchaos_own(device):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    like = {"device": device, "dtype": torch.float32 if device == "cpu" else torch.bfloat16}
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp"), emulate=device == "cpu")
    layer = convert_to_float8_training(torch.nn.Linear(32, 48, **like), config=config)
    rows, low_rank, up = (torch.randn(shape, **like, requires_grad=True) for shape in ((21, 32), (21, 4), (48, 4)))
    factors, d_out = (rows, layer.weight, layer.bias, low_rank, up), torch.randn(21, 48, **like)
    outs = fp8_linear(*factors), layer(rows) + low_rank @ up.T
    for got, want in zip(*([out, *torch.autograd.grad(out, factors, d_out)] for out in outs), strict=True):
        assert (got - want).norm() <= (1e-6 if device == "cpu" else 8e-3) * want.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_update_too_small_for_bfloat16_changes_no_product(device):
    rows, loaded, d_out = (torch.randn(shape).to(device, torch.bfloat16) for shape in ((21, 32), (48, 32), (21, 48)))
    updated = loaded.float() * (1 + 1e-4 * torch.randn(48, 32, device=device))
    outs = [fp8_linear(rows.requires_grad_(), weight, None, None, None) for weight in (loaded, updated)]
    assert torch.equal(*outs)
    assert torch.equal(*(torch.autograd.grad(out, rows, d_out)[0] for out in outs))


def test_checkpointing_does_not_change_the_rounded_gradient():
    documents, models = random_documents(200, 1, 130), [longctx.patch(tiny_model(), **BOTH) for _ in "ab"]
    models[0].gradient_checkpointing_disable()
    assert distance(*(step(model, documents)[1] for model in models)) < 1e-6


def test_documents_do_not_share_a_scale():
    model, (first, second, other) = longctx.patch(tiny_model(), **BOTH).eval(), random_documents(9, 11, 9)
    with torch.no_grad():
        logits = [model(**packed([neighbour, second])).logits[0, 9:] for neighbour in (first, other)]
    assert torch.equal(*logits)


def test_generate_and_unpatch_are_exact():
    tokens, stock, model = (
        random_documents(12)[0][None],
        tiny_model().eval(),
        longctx.patch(tiny_model(), **BOTH).eval(),
    )
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(*(m.generate(tokens, **options).logits for m in (model, stock)), atol=1e-4, rtol=1e-4)
    assert model.state_dict().keys() == stock.state_dict().keys()
    assert torch.equal(longctx.unpatch(model)(tokens).logits, stock(tokens).logits)


def test_what_fp8_linear_cannot_take_is_refused_before_anything_changes(monkeypatch):
    model = tiny_model(hidden_size=24)
    with pytest.raises(NotImplementedError, match="multiples of 16"):
        longctx.patch(model, fp8_linear=True)
    assert model.config._attn_implementation == "eager"
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ValueError, match="pip install torchao"):
        longctx.patch(tiny_model(), fp8_linear=True)
