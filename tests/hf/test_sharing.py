"""A shared prefix is computed once, with the outputs and gradients of each document alone."""

import contextlib
import itertools
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

import longctx
from longctx.hf.batch.ordered.prefixes import SHORTEST_PREFIX, find_shared_prefixes
from longctx.hf.model_info import ModelInfo
from tests.hf import models
from tests.hf.families import tiny_family
from tests.hf.models import (
    BATCHES,
    FAMILIES,
    assert_same_step,
    branched,
    each_alone,
    each_path_alone,
    gradients,
    packed,
    padded,
    random_documents,
    real,
    tiny_model,
    with_shared_prefixes,
)
from tests.probes import attention_forwards

MODELS = [
    "llama", "gemma2", "gpt_oss", "gemma3_multimodal", "gemma4", "deepseek_v3",
    "qwen3_5", "nemotron_h", "kimi_linear", "jamba", "zaya",
]  # fmt: skip
# Branches out of order, at the first token, at the trunk's end, and where the positions happen to go on.
TREES = (23, (20, 4), (1, 9), (23, 2), (20, 1), (21, 7)), (3,), (70, (2, 3), (66, 5))


def build(family):
    return tiny_model(family) if family in FAMILIES else tiny_family(family)


@contextlib.contextmanager
def tokens_through_layers(model):
    counts = set()
    with (
        ModelInfo.of(model).layers[-1].register_forward_pre_hook(lambda _, args: counts.add(args[0].shape[:2].numel()))
    ):
        yield counts


def assert_exact(model, batch, alone):
    models.assert_exact(model, batch, alone, use_cache=False)  # a call that returns a cache shares nothing


@pytest.mark.parametrize("family", MODELS)
def test_documents_that_begin_alike(family):
    documents = with_shared_prefixes()
    model, alone = longctx.patch(build(family)), each_alone(build(family), documents)
    for form in ("left", "right", "position_ids", "gaps") if family in ("llama", "qwen3_5") else ("left",):
        with tokens_through_layers(model) as counts:
            assert_exact(model, BATCHES[form](documents), alone)
        assert counts == {(29 + 5 + 7) + (23 + 1 + 3 + 6) + 11}


@pytest.mark.parametrize("family", MODELS)
def test_branches_that_the_caller_lays_out(family):
    batch, paths = branched(*TREES)
    model, alone = longctx.patch(build(family)), each_path_alone(build(family), paths)
    assert_exact(model, batch, alone)
    if family in ("gemma2", "qwen3_5"):  # a padded row for each tree
        rows = {name: t[0].split([46, 3, 78]) for name, t in batch.items()}
        batch = {name: padded(parts, "right")["input_ids"] for name, parts in rows.items()}
        assert_exact(model, batch | {"attention_mask": padded(rows["input_ids"], "right")["attention_mask"]}, alone)


def test_offloaded_layers_run_each_mask_once():
    documents = with_shared_prefixes()
    model, batch = longctx.patch(tiny_model(), offload_activations=True), padded(documents, "left")
    with attention_forwards() as calls:
        loss = model(**batch, labels=batch["input_ids"]).loss
        found = gradients(model, loss)
    assert len(calls) == 2 * 2
    assert_same_step(loss, found, *each_alone(tiny_model(), documents)[1:])


def test_the_routers_loss_and_hidden_states_are_as_if_unshared():
    batch = padded(with_shared_prefixes(), "right")
    batch |= {"labels": batch["input_ids"].masked_fill(~real(batch), -100)}
    stock, model = (tiny_model("qwen3_moe", router_aux_loss_coef=1.0) for _ in range(2))
    asked = {"output_router_logits": True, "output_hidden_states": True, "use_cache": False}
    want, got = stock(**batch, **asked), longctx.patch(model)(**batch, **asked)
    torch.testing.assert_close(got.hidden_states[1][real(batch)], want.hidden_states[1][real(batch)])
    assert_same_step(got.loss, gradients(model, got.loss), want.loss, gradients(stock, want.loss))


def with_lora_dropout():
    return get_peft_model(tiny_model(), LoraConfig(lora_dropout=0.1, target_modules=["q_proj"]))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (tiny_model, {"share_prefixes": False}),
        (lambda: tiny_model(attention_dropout=0.1), {}),
        (with_lora_dropout, {}),
        (lambda: tiny_model("longrope"), {}),
    ],
    ids=["turned off", "attention dropout", "LoRA dropout", "length-dependent RoPE"],
)
def test_where_nothing_may_be_shared(make, options):
    model, batch = longctx.patch(make(), **options).train(), padded(with_shared_prefixes(), "left")
    with tokens_through_layers(model) as counts:
        model(**batch, labels=batch["input_ids"])
    assert counts == {batch["input_ids"].numel()}


def test_nothing_is_shared_under_neftune():
    model, batch = longctx.patch(tiny_model()).train(), padded(with_shared_prefixes(), "left")
    model.get_input_embeddings().neftune_noise_alpha = 5  # as Trainer marks it
    with tokens_through_layers(model) as counts:
        model(**batch, labels=batch["input_ids"])
    assert counts == {batch["input_ids"].numel()}


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "zaya"])
def test_equal_rows_a_row_of_padding_and_a_batch_of_padding(family):
    documents = random_documents(20) * 3
    model, batch = longctx.patch(build(family)), padded([*documents, documents[0][:0]], "right")
    with tokens_through_layers(model) as counts:
        assert_exact(model, batch, each_alone(build(family), documents))
    assert counts == {20}
    tokens = batch["input_ids"]
    assert model(tokens, attention_mask=torch.zeros_like(tokens), labels=tokens).loss == 0


def test_the_same_tokens_at_other_positions_or_of_other_types_are_not_shared():
    tokens, stock = random_documents(20)[0].expand(2, -1), tiny_family("gpt2")
    model = longctx.patch(tiny_family("gpt2"))
    second = torch.tensor([[0], [1]]).expand(2, 20)
    for differing in ({"position_ids": torch.arange(20) + second}, {"token_type_ids": second}):
        torch.testing.assert_close(*(one(tokens, **differing, use_cache=False).logits for one in (model, stock)))


def test_a_call_that_returns_a_cache_is_not_shared():
    model, batch = longctx.patch(tiny_model()).eval(), padded(with_shared_prefixes(), "left")
    with torch.no_grad():
        assert model(**batch, use_cache=True).past_key_values.get_seq_length() == batch["input_ids"].shape[1]


@pytest.mark.parametrize(
    ("positions", "starts"),
    [([0, 1, 2, 4], [0, 0, 0, 1]), ([0, 1, 2, 0], [0, 0, 0, 1]), ([1, 2, 3, 4], [1, 0, 0, 0])],
    ids=["beyond the trunk", "at position 0", "no trunk"],
)
def test_a_branch_that_continues_nothing(positions, starts):
    batch = packed(random_documents(4)) | {"position_ids": torch.tensor([positions])}
    with pytest.raises(ValueError, match="a branch must follow its trunk"):
        longctx.patch(tiny_model())(**batch, branch_starts=torch.tensor([starts], dtype=torch.bool))


def test_branches_under_length_dependent_rope_are_refused():
    with pytest.raises(NotImplementedError, match="a trunk cannot serve its branches"):
        longctx.patch(tiny_model("longrope"))(**branched((10, (8, 9)))[0])


def fewest_tokens(documents):
    """By trying every set of trunks."""

    def shared(a, b):
        length = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
        return length if length >= SHORTEST_PREFIX else 0

    numbers = range(len(documents))
    choices = (trunks for count in numbers for trunks in itertools.combinations(numbers, count + 1))
    saved = (
        sum(max(shared(documents[i], documents[t]) for t in trunks) for i in numbers if i not in trunks)
        for trunks in choices
    )
    return sum(map(len, documents)) - max(saved)


@pytest.mark.parametrize("seed", range(40))
def test_the_layout_holds_every_document_in_nearly_the_fewest_tokens(seed):
    draw = random.Random(seed)
    documents = [[draw.randrange(300) for _ in range(40)]]
    for _ in range(draw.randrange(1, 7)):
        start = draw.choice(documents)[: draw.randrange(1, 60)]
        documents.append(start + [draw.randrange(300) for _ in range(draw.randrange(30))])
    tokens, lengths = torch.tensor([t for document in documents for t in document]), list(map(len, documents))
    found, fewest = find_shared_prefixes(tokens[:, None], torch.tensor(lengths)), fewest_tokens(documents)
    if found is None:
        assert fewest > 0.85 * len(tokens)
        return
    assert fewest <= len(found.sources) <= 1.1 * fewest
    contexts = []  # of each token in the layout
    for token, begins, fork in zip(tokens[found.sources].tolist(), found.begins, found.forks, strict=True):
        if begins and not fork:
            trunk = len(contexts)
        contexts.append([*(contexts[trunk + fork - 1] if fork else [] if begins else contexts[-1]), token])
    assert [contexts[place] for place in found.places] == [d[: i + 1] for d in documents for i in range(len(d))]
