"""A batch is described once, and every patched part reads that description."""

import copy
from unittest import mock

import pytest
import torch

import longctx
from longctx.hf import implicit_state
from longctx.hf.batch.documents import Documents
from longctx.hf.batch.layout import Layout
from tests.hf.models import BATCHES, random_documents, tiny_model


@pytest.mark.parametrize("form", ["position_ids", "left", "cu_seq_lens"])
@pytest.mark.parametrize(("family", "kinds_of_mask"), [("llama", 1), ("gemma3_multimodal", 2), ("longrope", 1)])
def test_documents_are_found_once_in_a_step(family, kinds_of_mask, form):
    model, batch = longctx.patch(tiny_model(family)), BATCHES[form](random_documents(17, 9))
    with (
        mock.patch.object(Documents, "find", wraps=Documents.find) as find,
        mock.patch.object(Layout, "of", wraps=Layout.of) as layouts,
    ):
        model(**batch, labels=batch["input_ids"]).loss.backward()
    assert (find.call_count, layouts.call_count) == (1, kinds_of_mask)


def test_a_recompute_sees_its_own_batch_and_nothing_is_left_afterwards():
    model, seen = longctx.patch(tiny_model()), []
    model.model.layers[0].mlp.register_forward_pre_hook(
        lambda *_: seen.append(implicit_state.current_batch().documents.real.shape[1])
    )
    first, second = (model(ids[None], labels=ids[None]).loss for ids in random_documents(7, 11))
    first.backward()
    second.backward()
    assert seen == [7, 11, 7, 11]
    assert implicit_state.current_batch() is implicit_state.current_layer() is None


def test_a_copy_of_a_patched_model_has_its_own_state():
    model, tokens = longctx.patch(tiny_model()), random_documents(9)[0][None]
    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.zero_()
    assert twin(tokens, labels=tokens).loss.item() == pytest.approx(torch.tensor(97.0).log().item())
    longctx.unpatch(twin)
    assert model(tokens, labels=tokens).logits is None


def test_a_mask_as_long_as_a_static_cache():
    from transformers import StaticCache

    stock, tokens = tiny_model().eval(), random_documents(9)[0][None]
    model, cache = longctx.patch(copy.deepcopy(stock)), StaticCache(stock.config, max_cache_len=16)
    with torch.no_grad():
        for start, end in ((0, 6), (6, 9)):
            mask = (torch.arange(16) < end)[None].long()
            logits = model(tokens[:, start:end], attention_mask=mask, past_key_values=cache).logits
        torch.testing.assert_close(logits, stock(tokens).logits[:, 6:], atol=1e-4, rtol=1e-4)
