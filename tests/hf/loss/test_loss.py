import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

import longctx
from longctx_kernels.runtime import say_once
from tests.hf.models import assert_same_gradients, each_alone, gradients, packed, padded, random_documents, tiny_model
from tests.probes import largest_tensor


@pytest.fixture
def documents():
    return random_documents(11, 7)


@pytest.mark.parametrize("family", ["llama", "gemma3", "granite", "gemma3_multimodal"])
@pytest.mark.parametrize("training", [True, False])
def test_logits_never_exist_whole(family, training):
    tokens, vocab = torch.randint(3, 90, (1, 1024)), 4000
    model = longctx.patch(tiny_model(family, vocab_size=vocab)).train(training)
    with largest_tensor() as largest, torch.set_grad_enabled(training):
        output = model(tokens, labels=tokens)
        if training:
            output.loss.backward()
    assert list(output) == ["loss"]
    assert largest.elements <= 1024 * vocab / 8


@pytest.mark.parametrize("wanted", ["loss", "log_probs", "token_scores"])
def test_only_tokens_with_a_target_go_through_the_head(wanted):
    tokens, vocab = torch.randint(3, 90, (1, 1024)), 40_000
    model = longctx.patch(tiny_model(vocab_size=vocab))
    labels = tokens.masked_fill(torch.arange(1024) < 1014, -100)
    with FlopCounterMode(display=False) as flops, torch.no_grad():
        model(tokens, labels=labels, **({} if wanted == "loss" else {f"return_{wanted}": True}))
    assert flops.get_total_flops() < 1024 * vocab * 32 * 2 / 4  # a quarter of the whole head's


def test_return_logits(documents):
    batch = packed(documents)
    logits, loss, expected = each_alone(tiny_model("gemma3"), documents)
    model = longctx.patch(tiny_model("gemma3"))
    output = model(**batch, labels=batch["input_ids"], return_logits=True)
    torch.testing.assert_close((output.logits[0], output.loss), (logits, loss))
    assert_same_gradients(gradients(model, output.loss), expected)


def test_num_items_in_batch_and_tuples(documents):
    batch, model = packed(documents), longctx.patch(tiny_model())
    (loss,) = model(**batch, labels=batch["input_ids"], num_items_in_batch=torch.tensor(64), return_dict=False)
    torch.testing.assert_close(loss, each_alone(tiny_model(), documents)[1] * 16 / 64)


def test_a_count_that_may_include_dropped_labels_is_pointed_out(documents, caplog):
    say_once.cache_clear()
    batch, model = packed(documents), longctx.patch(tiny_model())
    model(**batch, labels=batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100), num_items_in_batch=16)
    assert "num_items_in_batch" not in caplog.text
    model(**batch, labels=batch["input_ids"], num_items_in_batch=17)
    assert "num_items_in_batch" in caplog.text


def test_shift_labels_do_not_cross_into_the_next_document(documents):
    batch = packed(documents)
    shifted = torch.nn.functional.pad(batch["input_ids"][:, 1:], (0, 1), value=-100)
    loss = longctx.patch(tiny_model())(**batch, shift_labels=shifted).loss
    torch.testing.assert_close(loss, each_alone(tiny_model(), documents)[1])


def test_shift_labels_may_give_a_documents_last_token_a_target(documents):
    batch = packed([document[:-1] for document in documents])
    shifted = torch.cat([document[1:] for document in documents])[None]
    loss = longctx.patch(tiny_model())(**batch, shift_labels=shifted).loss
    torch.testing.assert_close(loss, each_alone(tiny_model(), documents)[1])


def test_no_targets_give_zero_and_not_nan(documents):
    batch, model = packed(documents), longctx.patch(tiny_model())
    loss = model(**batch, labels=torch.full_like(batch["input_ids"], -100)).loss
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients(model, loss).values())


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_router_loss_is_kept_and_skips_padding(documents, family):
    batch = padded(documents, "right")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    stock, model = (tiny_model(family, output_router_logits=True, router_aux_loss_coef=0.5) for _ in range(2))
    want, got = stock(**batch), longctx.patch(model)(**batch)
    torch.testing.assert_close((got.loss, got.aux_loss), (want.loss, want.aux_loss))
    assert_same_gradients(gradients(model, got.loss), gradients(stock, want.loss))


@pytest.mark.parametrize("head", [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head", "norm"]}])
def test_a_head_that_peft_wraps_after_patching(documents, head):
    def adapted(model):
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | head))

    batch, model = packed(documents), adapted(longctx.patch(tiny_model()))
    _, loss, expected = each_alone(adapted(tiny_model()), documents)
    got = model(**batch, labels=batch["input_ids"]).loss
    torch.testing.assert_close(got, loss)
    assert_same_gradients(gradients(model, got), expected)


def test_a_label_outside_the_vocabulary_is_an_error(documents):
    tokens = documents[0][None]
    with pytest.raises(ValueError, match="97 tokens"):
        longctx.patch(tiny_model())(tokens, labels=tokens + 100)
