import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache

import longctx
from longctx.hf.batch import cached_layout as cached
from tests.hf.models import FAMILIES, LENGTH_DEPENDENT, packed, padded, random_documents, tiny_model
from tests.probes import attention_forwards, largest_allocation, no_host_sync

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


@pytest.mark.parametrize("many", [3, 256], ids=["training kernels", "decoding kernel"])
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=str)
@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gpt_oss", "deepseek_v3"])
def test_chunked_prefill_gives_the_stock_logits(monkeypatch, family, options, many):
    monkeypatch.setattr(cached, "MANY_QUERIES", many)
    batch = (
        padded(random_documents(9, 3, 14), "left") | GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    )
    got = longctx.patch(tiny_model(family)).generate(**batch, **options, prefill_chunk_size=4)
    torch.testing.assert_close(got.logits, tiny_model(family).generate(**batch).logits, atol=2e-5, rtol=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("static", [False, True])
def test_a_step_copies_no_cache_and_runs_no_training_kernel(monkeypatch, static, side):
    monkeypatch.setattr("longctx_kernels.decoding.torch.KEY_TILE", 64)
    model, documents = longctx.patch(tiny_model()).eval(), random_documents(250, 200)
    batch = padded([document[:-1] for document in documents], side)
    cache = StaticCache(model.config, max_cache_len=256) if static else DynamicCache(config=model.config)
    model(**batch, past_key_values=cache)
    step = {"input_ids": torch.stack([d[-1:] for d in documents]), "position_ids": torch.tensor([[249], [199]])}
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
    with largest_allocation() as largest, attention_forwards() as forwards:
        got = model(**step, attention_mask=mask, past_key_values=cache).logits[:, 0]
    assert not forwards
    assert largest.elements < cache.layers[0].keys.numel() / 4
    torch.testing.assert_close(got, torch.stack([tiny_model()(d[None]).logits[0, -1] for d in documents]))


def test_caches_that_share_a_prefix_do_not_write_over_each_other():
    model, cache = longctx.patch(tiny_model()).eval(), DynamicCache(config=tiny_model().config)
    prefix, first, second = random_documents(8, 60, 3)

    def go_on(cache, tokens, history):
        got = torch.cat([model(token.view(1, 1), past_key_values=cache).logits[0] for token in tokens])
        torch.testing.assert_close(got, tiny_model()(torch.cat([*history, tokens])[None]).logits[0, -len(tokens) :])

    with torch.inference_mode():
        go_on(cache, prefix[:-1], [])
    with torch.no_grad():
        go_on(cache, prefix[-1:], [prefix[:-1]])
        fork, clone = copy.copy(cache), copy.deepcopy(cache)
        fork.layers = list(map(copy.copy, cache.layers))
        go_on(cache, first[:2], [prefix])
        for other in (fork, clone):
            go_on(other, second, [prefix])
        go_on(cache, first[2:], [prefix, first[:2]])
        cache.crop(-59)
        go_on(cache, second, [prefix, first[:1]])
    go_on(cache, second, [prefix, first[:1], second])
    assert "update" not in vars(cache.layers[0])


@pytest.mark.gpu
@torch.no_grad()
def test_a_step_on_a_static_cache_can_be_a_cuda_graph():
    model, tokens = longctx.patch(tiny_model().cuda()).eval(), random_documents(20)[0][None].cuda()
    cache, graph = StaticCache(model.config, max_cache_len=600), torch.cuda.CUDAGraph()
    model(tokens[:, :16], past_key_values=cache)
    step = {
        "input_ids": tokens[:, 16:17].clone(),
        "position_ids": torch.tensor([[16]]).cuda(),
        "past_key_values": cache,
    }
    with no_host_sync():
        model(**step)
    with torch.cuda.graph(graph):
        logits = model(**step).logits
    want = tiny_model().cuda()(tokens).logits
    for place in range(17, 20):
        step["input_ids"].copy_(tokens[:, place])
        step["position_ids"].fill_(place)
        graph.replay()
        torch.testing.assert_close(logits[:, 0], want[:, place], atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=str)
def test_on_a_gpu(options):
    batch = {name: t.cuda() for name, t in padded(random_documents(9, 3, 600), "left").items()}
    want = tiny_model("qwen2").cuda().generate(**batch, **GREEDY)
    assert torch.equal(longctx.patch(tiny_model("qwen2").cuda()).generate(**batch, **GREEDY, **options), want)
