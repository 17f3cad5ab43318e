import pytest
import torch

import longctx
from tests.hf.models import FAMILIES, LENGTH_DEPENDENT, packed, padded, random_documents, tiny_model

GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "suppress_tokens": [96]}


@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}, {"use_cache": False}], ids=str
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_left_padded_batch_gives_the_stock_tokens(family, options):
    batch = padded(random_documents(9, 3, 14), "left")
    want = tiny_model(family).generate(**batch, **GREEDY, **options)
    assert torch.equal(longctx.patch(tiny_model(family)).generate(**batch, **GREEDY, **options), want)


@pytest.mark.parametrize("family", LENGTH_DEPENDENT)
def test_length_dependent_rope_gives_the_stock_tokens(family):
    batch = padded(random_documents(3, 14), "left")
    want = tiny_model(family).generate(**batch, **GREEDY)
    assert torch.equal(longctx.patch(tiny_model(family)).generate(**batch, **GREEDY), want)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"prefill_chunk_size": 4}], ids=str)
def test_attention_alone_gives_the_stock_tokens(side, options):
    longctx.register()
    batch = padded(random_documents(9, 3, 14), side)
    if side == "right":  # a prompt ends in a real token, so the padding is inside it
        batch = {name: torch.cat([t, t[:, :1]], 1) for name, t in batch.items()}
    want = tiny_model().generate(**batch, **GREEDY, **options)
    assert torch.equal(tiny_model("llama", "longctx").generate(**batch, **GREEDY, **options), want)


@torch.no_grad()
@pytest.mark.parametrize("form", ["packed", "padded"])
def test_a_cache_goes_on_with_the_last_document_alone(form):
    first, second = random_documents(12, 8)
    model = longctx.patch(tiny_model()).eval()
    if form == "packed":
        prompt = packed([first, second[:-1]])
        step = {"input_ids": second[None, -1:], "position_ids": torch.tensor([[7]])}
    else:
        prompt, whole = padded([first[:-1], second[:-1]], "left"), padded([first, second], "left")
        step = whole | {"input_ids": whole["input_ids"][:, -1:]}
    cache = model(**prompt, use_cache=True).past_key_values
    got = model(**step, past_key_values=cache).logits[-1, -1]
    torch.testing.assert_close(got, tiny_model()(second[None]).logits[0, -1])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=str)
def test_on_a_gpu(options):
    batch = {name: t.cuda() for name, t in padded(random_documents(9, 3, 14), "left").items()}
    want = tiny_model("qwen2").cuda().generate(**batch, **GREEDY)
    assert torch.equal(longctx.patch(tiny_model("qwen2").cuda()).generate(**batch, **GREEDY, **options), want)
