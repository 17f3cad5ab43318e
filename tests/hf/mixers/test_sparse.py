"""Chunked and indexed attention against the unpatched model on each document alone."""

import copy
import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache

import longctx
from longctx.hf.batch.ordered import key_blocks
from longctx.hf.mixers.finding import find_mixers
from longctx.hf.mixers.indexed.scores import Scores
from longctx.hf.model_info import ModelInfo
from longctx.hf.overrides import replacement_of
from longctx.hf.patch import apply_patch
from longctx.hf.state import PatchOptions
from longctx.memory.layer_plan import LayerPlan
from tests.hf.families import ALL_FAMILIES, HAS_TOP_K_HELPERS, tiny_family
from tests.hf.models import (
    BATCHES,
    assert_same_gradients,
    branched,
    each_alone,
    each_path_alone,
    gradients,
    packed,
    padded,
    random_documents,
    with_shared_prefixes,
)
from tests.hf.test_sharing import TREES, assert_exact, tokens_through_layers
from tests.probes import largest_allocation

QWEN4 = {"indexer_compress_ratio": 4, "indexer_budget": 8}
N_GRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "heads_per_ngram": 2, "split_ngram_parts": 1}
MODELS = {
    "llama4": ("llama4_text", {"no_rope_layers": [1, 0, 1, 0], "attn_scale": 0.5}),
    "qwen4": ("qwen4_text", QWEN4),
    "qwen4_n_grams": ("qwen4_moe_text", QWEN4 | N_GRAMS),
    "deepseek": ("deepseek_v32", {}),
    "glm_shared": ("glm_moe_dsa", {"indexer_types": ["full", "shared"] * 2}),
    "hy_sinks": ("hy_v4", {}),
}
CACHE = "cache" if HAS_TOP_K_HELPERS else "past_key_values"  # transformers has renamed it
needs_helpers = pytest.mark.skipif(not HAS_TOP_K_HELPERS, reason="needs transformers' top-k helpers")


def build(name, **changes):
    if name != "llama4" and not HAS_TOP_K_HELPERS:
        pytest.skip("needs transformers' top-k helpers")
    family, settings = MODELS[name]
    return tiny_family(family, **settings | changes)


@pytest.fixture
def documents():
    """Far longer than the budget or a chunk, shorter than a block of keys, and at no multiple of either."""
    return random_documents(45, 1, 3, 26)


@pytest.mark.parametrize("name", MODELS)
def test_every_form_of_batch(name, documents):
    model, alone = longctx.patch(build(name)), each_alone(build(name), documents)
    for form in BATCHES if name in ("llama4", "qwen4") else ("left", "gaps"):
        batch = BATCHES[form](documents)
        assert_exact(model, {key: value for key, value in batch.items() if key != "use_cache"}, alone)


@pytest.mark.parametrize("name", ["llama4", "qwen4", "deepseek"])
def test_an_evaluation_that_asks_for_a_cache(name, documents):
    model, (logits, _, _) = longctx.patch(build(name)).eval(), each_alone(build(name), documents)
    for batch in (packed(documents), padded(documents, "left"), padded(documents, "right")):
        real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
        with torch.no_grad():
            torch.testing.assert_close(model(**batch, use_cache=True).logits[real], logits, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("name", ["llama4", "qwen4", "qwen4_n_grams", "glm_shared"])
def test_shared_prefixes_and_branches(name):
    model, documents = longctx.patch(build(name)), with_shared_prefixes()
    with tokens_through_layers(model) as counts:
        assert_exact(model, padded(documents, "left"), each_alone(build(name), documents))
    assert max(counts) < sum(map(len, documents)) / 2
    batch, paths = branched(*TREES)
    assert_exact(model, batch, each_path_alone(build(name), paths))


@pytest.mark.parametrize("seed", range(4))
def test_random_forks_blocks_and_chunks(seed):
    draw = random.Random(seed)
    size = draw.choice([1, 3, 4])
    lengths = [draw.randint(1, 30) for _ in range(2)]
    batch, paths = branched(*((n, *((draw.randint(1, n), draw.randint(2, 9)) for _ in range(3))) for n in lengths))
    indexed = {"indexer_compress_ratio": size, "indexer_budget": 2 * size, "layer_types": ["indexed_attention"] * 4}
    name, changes = ("qwen4", indexed) if seed % 2 else ("llama4", {"attention_chunk_size": size + 1})
    assert_exact(longctx.patch(build(name, **changes)), batch, each_path_alone(build(name, **changes), paths))


@pytest.mark.parametrize("name", ["qwen4", "glm_shared"])
@pytest.mark.parametrize("plan", [LayerPlan(), LayerPlan(offloaded=4), LayerPlan(kept=1, mlp_tiles=2)])
def test_a_checkpointed_layer_selects_once(name, plan, documents):
    model, (_, loss, expected) = apply_patch(build(name), PatchOptions(plan=plan)), each_alone(build(name), documents)
    batch = packed(documents)
    with mock.patch.object(key_blocks, "select_keys", wraps=key_blocks.select_keys) as select:
        got = model(**batch, labels=batch["input_ids"]).loss
        assert_same_gradients(gradients(model, got), expected, 2e-4)
    torch.testing.assert_close(got, loss)
    assert select.call_count == len(ModelInfo.of(model).indexers()) == 2


def test_dropout_in_an_adapted_indexer_leaves_the_recompute_right(documents):
    """The recompute skips the indexer, and must still draw the forward's masks for the adapters after it."""
    lora = LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False)
    adapted, batch, found = get_peft_model(build("qwen4"), lora), packed(documents), []
    for plan in (LayerPlan(), LayerPlan(kept=4)):
        model = apply_patch(copy.deepcopy(adapted), PatchOptions(plan=plan)).train()
        torch.manual_seed(0)
        found.append(gradients(model, model(**batch, labels=batch["input_ids"]).loss))
    assert_same_gradients(*found)


@pytest.mark.parametrize("name", ["qwen4", "deepseek"])
def test_no_tensor_grows_with_queries_times_keys(name):
    changes = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"]}
    changes |= {"mlp_layer_types": ["dense"]} if name == "deepseek" else {}
    model, sizes = longctx.patch(build(name, **changes)), []
    for tokens in (1024, 2048):
        batch = packed(random_documents(tokens))
        with largest_allocation() as largest:
            model(**batch, labels=batch["input_ids"]).loss.backward()
        sizes.append(largest.elements)
    assert sizes[1] <= 2.05 * sizes[0]


@pytest.mark.parametrize("name", ["llama4", "qwen4", "qwen4_n_grams", "glm_shared", "hy_sinks"])
@pytest.mark.parametrize("cache", [None, "static"])
def test_generate_gives_each_prompt_its_own_logits(name, cache):
    if cache and not HAS_TOP_K_HELPERS:
        pytest.skip("this transformers cannot build a chunked mask for a static cache")
    prompts, stock = random_documents(37, 22), build(name).eval()
    options = {"max_new_tokens": 7, "do_sample": False, "eos_token_id": None, "disable_compile": True}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    got = longctx.patch(build(name)).eval().generate(**padded(prompts, "left"), cache_implementation=cache, **options)
    for row, prompt in enumerate(prompts):
        want = torch.cat(stock.generate(prompt[None], **options).logits)
        torch.testing.assert_close(torch.stack(got.logits)[:, row], want, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("name", ["llama4", "qwen4", "deepseek"])
@torch.no_grad()
def test_a_prompt_in_several_calls(name):
    model, (tokens,) = longctx.patch(build(name)).eval(), random_documents(62)
    cache, cuts = DynamicCache(config=model.config), itertools.pairwise([0, 19, 22, 41, 42, 62])
    got = torch.cat([model(tokens[None, a:b], **{CACHE: cache}).logits for a, b in cuts], 1)
    torch.testing.assert_close(got, build(name).eval()(tokens[None]).logits, atol=2e-4, rtol=2e-4)


def test_modules_that_a_device_map_has_hooked(documents):
    model = build("qwen4")
    for path in ModelInfo.of(model).indexers():
        for module in (model.get_submodule(path), model.get_submodule(path.removesuffix(".indexer"))):
            add_hook_to_module(module, AlignDevicesHook("cpu"))
    assert_exact(longctx.patch(model), packed(documents), each_alone(build("qwen4"), documents))


@pytest.mark.parametrize("name", ["llama4", "qwen4"])
def test_unpatch_gives_the_stock_model_back(name):
    tokens = random_documents(30)[0][None]
    assert torch.equal(longctx.unpatch(longctx.patch(build(name)))(tokens).logits, build(name)(tokens).logits)


def test_qwen4s_streams_are_fused():
    connection = longctx.patch(build("qwen4")).model.layers[0].attn_hyper_connection
    assert replacement_of(connection)
    assert replacement_of(connection.hc_norm)


def test_flops_count_only_the_keys_that_are_seen():
    def pairs(name, layer):
        (mixer,) = find_mixers(ModelInfo.of(build(name))).by_layer[layer]
        return mixer.flops(np.array([14, 2])) / mixer.pair_flops

    assert pairs("llama4", 0) == 21 + 21 + 3 + 3  # chunks of 6
    assert pairs("glm_shared", 1) == 10 + 10 * 4 + 3 < pairs("glm_shared", 0)  # a budget of 4; only the first selects


@needs_helpers
def test_what_cannot_be_exact_is_refused(documents):
    with pytest.raises(NotImplementedError, match="fp8_attention"):
        longctx.patch(build("qwen4"), fp8_attention=True)
    model = longctx.patch(build("deepseek")).eval()
    with pytest.raises(NotImplementedError, match="one document in each row"):
        model(**packed(documents), cache=DynamicCache(config=model.config))
    with pytest.raises(NotImplementedError, match="each KV head"):
        longctx.patch(tiny_family("minimax_m3_vl_text", layer_types=["minimax_m3_sparse"] * 4))
    longctx.register()
    model = build("deepseek")
    model.set_attn_implementation("longctx")
    with pytest.raises(NotImplementedError, match=r"only after longctx\.patch"):
        model(**packed(documents))


@pytest.mark.skipif(HAS_TOP_K_HELPERS or "deepseek_v32" not in ALL_FAMILIES, reason="needs an older transformers")
def test_an_older_indexer_is_refused():
    with pytest.raises(NotImplementedError, match="newer transformers"):
        longctx.patch(tiny_family("deepseek_v32"))


@pytest.mark.parametrize(
    "scoring",
    [lambda s: s * -1.0, lambda s: s.sum(dim=-2), lambda s: s.relu().sum(dim=-1), torch.sigmoid, lambda s: s.exp()],
)
def test_another_way_of_scoring_is_refused(scoring):
    with pytest.raises(NotImplementedError, match="its indexer scores keys with"):
        scoring(Scores(torch.zeros(1, 2, 3, 4), torch.zeros(1, 2, 4)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama4", "qwen4", "glm_shared"])
def test_training_and_generating_on_a_gpu(name, documents):
    changes = {"layer_types": ["indexed_attention"] * 4} if name == "qwen4" else {}
    stock, documents = build(name, **changes).cuda(), [document.cuda() for document in documents]
    model = longctx.patch(copy.deepcopy(stock), offload_activations=True)
    assert_exact(model, packed(documents), each_alone(stock, documents))
    options = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    got, want = (one.eval().generate(documents[0][None], **options).logits for one in (model, stock))
    torch.testing.assert_close(got, want, atol=2e-4, rtol=2e-4)
