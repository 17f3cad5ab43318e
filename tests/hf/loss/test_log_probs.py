import pytest
import torch
from peft import LoraConfig, get_peft_model

import longctx
from longctx.hf.layers.token_rows import train_rows
from longctx_kernels.layers.cross_entropy import LogitMap, RowDeltas, linear_log_probs
from tests.hf.models import assert_same_gradients, gradients, packed, random_documents, tiny_model
from tests.probes import largest_tensor


def with_adapted_head(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False))


def with_trained_rows(model):
    train_rows(model.lm_head, [3, 40, 41])
    torch.nn.init.normal_(model.lm_head.lora_row_deltas, generator=torch.Generator().manual_seed(0))
    return model


@pytest.mark.parametrize(
    ("family", "change"),
    [("llama", None), ("gemma3", None), ("qwen2", None), ("granite", with_adapted_head), ("llama", with_trained_rows)],
)
def test_log_probs_are_those_of_each_document_alone(family, change):
    stock, model = ((change or (lambda model: model))(tiny_model(family)) for _ in range(2))
    documents = random_documents(21, 17)
    batch, weights = packed(documents), torch.randn(38)
    labels = batch["input_ids"].masked_fill(batch["position_ids"] < 5, -100)
    want = []
    for document in documents:
        all_log_probs = stock(input_ids=document[None]).logits[0].log_softmax(1)
        want.append(torch.nn.functional.pad(all_log_probs[4:-1].gather(1, document[5:, None])[:, 0], (4, 1)))
    want = torch.cat(want)

    output = longctx.patch(model)(**batch, labels=labels, return_log_probs=True)
    torch.testing.assert_close((output.log_probs[0], output.loss), (want, -want.sum() / 28))
    assert_same_gradients(gradients(model, output.log_probs[0] @ weights), gradients(stock, want @ weights))


def test_without_targets_every_weight_gets_a_zero_gradient():
    model, tokens = longctx.patch(tiny_model()), random_documents(9)[0][None]
    log_probs = model(tokens, labels=torch.full_like(tokens, -100), return_log_probs=True).log_probs
    got = gradients(model, log_probs.sum())
    assert got.keys() == dict(model.named_parameters()).keys()
    assert not any(tensor.any() for tensor in (log_probs, *got.values()))


def test_logits_never_exist_whole():
    model, tokens = longctx.patch(tiny_model(vocab_size=4000)).train(), torch.randint(3, 90, (1, 1024))
    with largest_tensor() as largest:
        model(tokens, labels=tokens, return_log_probs=True).log_probs.square().sum().backward()
    assert largest.elements <= 1024 * 4000 / 8


def test_log_probs_need_labels():
    with pytest.raises(ValueError, match="needs labels"):
        longctx.patch(tiny_model())(random_documents(9)[0][None], return_log_probs=True)


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [("cpu", torch.float32, 1e-5), pytest.param("cuda", torch.bfloat16, 2e-2, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("logit_map", [LogitMap(), LogitMap(0.5, 3.0)])
def test_the_linear_head_against_float64(device, dtype, tolerance, logit_map):
    shapes = (300, 64), (1000, 64), (1000,), (3, 64)
    inputs = [(torch.randn(shape, device=device) / 2).to(dtype).requires_grad_() for shape in shapes]
    tokens, weights = torch.tensor([1, 7, 500], device=device), torch.randn(300, device=device)
    targets = torch.randint(1000, (300,), device=device).where(torch.rand(300, device=device) < 0.7, -100)
    got = linear_log_probs(*inputs[:3], targets, logit_map, RowDeltas(tokens, inputs[3]))

    exact = hidden, weight, bias, deltas = [tensor.detach().double().requires_grad_() for tensor in inputs]
    logits = logit_map(hidden @ weight.index_add(0, tokens, deltas).T + bias)
    want = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    got = got, *torch.autograd.grad(got @ weights, inputs)
    want = want, *torch.autograd.grad(want @ weights.double(), exact)
    for one, other in zip(got, want, strict=True):
        assert (one - other).norm() <= tolerance * other.norm()
