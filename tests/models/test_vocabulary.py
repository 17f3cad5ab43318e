"""New tokens, and those that the base has never learnt."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import longctx
from longctx.config import Recipe
from longctx.hf.layers.token_rows import DELTAS
from longctx.models.loading import load_model
from longctx.models.spec import ModelSpec, TokenRows
from longctx.models.vocabulary import shared_rows
from tests.hf.families import tiny_family
from tests.hf.models import assert_same_gradients, each_alone, gradients, packed, random_documents, tiny_model
from tests.models.published import CHAT, TEMPLATE, assert_gives, some_tokens, store, stored
from tests.parallel.ranks import on_ranks
from tests.tokenizer import character_tokenizer
from tests.training.runs import logits_after_training, read_metrics, run_commands, save_model, train, write_rows

MARKERS = ["<|who|>", "<|over|>"]


@pytest.fixture
def chat(tmp_path):
    return {"dataset": write_rows(tmp_path / "chat.jsonl", [{"messages": CHAT}] * 2), "learning_rate": 1e-2}


def with_markers(folder):
    """Give a model's tokenizer two more tokens than its embedding has rows."""
    tokenizer = character_tokenizer()
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def chance_of_stopping(folder):
    tokens = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    return AutoModelForCausalLM.from_pretrained(folder)(tokens).logits[0, -2].softmax(-1)[tokens[0, -1]].item()


@pytest.mark.parametrize("family", ["llama", "gemma3"])  # whose embedding is tied, and scales its rows
def test_rows_get_the_gradient_that_they_have_in_the_whole_matrices(family):
    stock, documents = tiny_model(family), random_documents(30, 21)
    tokens = tuple(sorted({*documents[0][:6].tolist(), 96}))
    _, loss, whole = each_alone(stock, documents)
    recipe = Recipe(model_name_or_path="m", lora_r=2, dtype="float32")
    spec = ModelSpec(stock.config, weights=dict(stock.state_dict()), token_rows=TokenRows(tokens, tokens))
    model, batch = load_model(recipe, spec, torch.device("cpu")), packed(documents)
    for return_logits in (False, True):
        got = model(**batch, labels=batch["input_ids"], return_logits=return_logits).loss
        rows = {name: gradient for name, gradient in gradients(model, got).items() if name.endswith(DELTAS)}
        want = {name: whole[name.removeprefix("base_model.model.").replace(DELTAS, "weight")] for name in rows}
        assert len(rows) == (1 if family == "gemma3" else 2)
        assert_same_gradients(rows, {name: gradient[list(tokens)] for name, gradient in want.items()})
        torch.testing.assert_close(got, loss)


@pytest.mark.parametrize(
    "lora",
    [
        {},
        {"lora_r": 4},
        {"lora_r": 4, "lora_modules_to_save": "lm_head"},
        {"lora_r": 4, "lora_target_modules": "up_proj,lm_head"},
    ],
)
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_added_tokens_grow_the_embedding_and_are_learnt(tmp_path, chat, monkeypatch, capsys, family, lora):
    base, run = save_model(tmp_path / "model", family), tmp_path / "run"
    tokens = torch.cat([some_tokens(), torch.tensor([[97, 98]])], 1)
    trained = logits_after_training(monkeypatch, tokens)
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    keys = {"add_tokens": "<|who|>", "add_special_tokens": "<|over|>", "chat_template": tmp_path / "t.jinja"}
    train(run, model_name_or_path=base, max_steps=40, lr_scheduler_type="constant", **chat, **keys, **lora)
    assert "grows from 97 to 99" in (said := capsys.readouterr().out)
    assert_gives(AutoModelForCausalLM.from_pretrained(run / "final"), tokens, trained[0])
    assert chance_of_stopping(run / "final") > 0.8
    assert 98 in json.loads((run / "final/generation_config.json").read_text())["eos_token_id"]
    if lora:
        assert "resize_token_embeddings(99)" in said
        assert "resize_token_embeddings(99)" in (run / "adapter/README.md").read_text()
        assert AutoTokenizer.from_pretrained(run / "adapter").chat_template == TEMPLATE
        assert_gives(model := longctx.load_adapter(run / "adapter"), tokens, trained[0])
        assert 98 in model.generation_config.eos_token_id
        assert_gives(AutoPeftModelForCausalLM.from_pretrained(run / "adapter"), tokens, trained[0], 2e-3)


def test_a_stop_token_that_shares_its_row_with_spare_ones_is_learnt(tmp_path, chat, capsys):
    base = with_markers(save_model(tmp_path / "model", vocab_size=110))
    weights = stored(base)
    weights["lm_head.weight"][99:] = weights["lm_head.weight"][98] + 1e-4 * torch.randn(11, 32)
    store(base, weights)
    train(tmp_path / "run", model_name_or_path=base, lora_r=4, max_steps=60, lr_scheduler_type="constant", **chat)
    assert "has not learnt '<|over|>'," in capsys.readouterr().out
    assert chance_of_stopping(tmp_path / "run/final") > 0.8
    after = stored(tmp_path / "run/final")
    assert torch.equal(after["model.embed_tokens.weight"], weights["model.embed_tokens.weight"])
    assert (after["lm_head.weight"] != weights["lm_head.weight"]).any(1).nonzero().tolist() == [[98]]


@pytest.mark.parametrize("engine", ["fsdp", "zero2", "zero3"])
def test_on_sharding_engines_and_resumed_on_another(tmp_path, chat, engine):
    commands = []
    for family in ("llama", "qwen2"):
        keys = chat | {"model_name_or_path": with_markers(save_model(tmp_path / family, family)), "lora_r": 3}
        keys |= {"packing": False, "optim": "sgd", "learning_rate": 0.3, "max_steps": 3, "save_steps": 2}
        train(tmp_path / family / "ddp", gradient_accumulation_steps=2, **keys)
        resumed = {"resume_from_checkpoint": tmp_path / family / "ddp/checkpoint-2"}
        for name, own in (("whole", {}), ("resumed", resumed)):
            commands.append(("train", keys | own | {"engine": engine, "output_dir": tmp_path / family / name}, None))
    on_ranks(2, run_commands, commands)
    for _, keys, _ in commands:
        run, alone = keys["output_dir"], keys["output_dir"].with_name("ddp")
        assert read_metrics(run)[-1]["loss"] == pytest.approx(read_metrics(alone)[-1]["loss"], rel=1e-4)
        assert_same_gradients(stored(run / "adapter"), stored(alone / "adapter"), tolerance=1e-3)


def test_gemmas_embedding_for_each_layer_grows_too(tmp_path, chat, monkeypatch):
    tiny_family("gemma4_text").save_pretrained(tmp_path / "model")
    trained = logits_after_training(monkeypatch, tokens := torch.tensor([[5, 97, 98]]))
    train(tmp_path / "run", model_name_or_path=with_markers(tmp_path / "model"), lora_r=2, max_steps=2, **chat)
    assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path / "run/final"), tokens, trained[0], 1e-3)
    assert_gives(longctx.load_adapter(tmp_path / "run/adapter"), tokens, trained[0], 1e-3)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "keys", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [98]}]
)
def test_an_adapter_that_peft_saved_after_a_resize_trains_on(tmp_path, chat, monkeypatch, keys, tied):
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "model", tie_word_embeddings=tied))
    model.resize_token_embeddings(104, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["v_proj"], task_type="CAUSAL_LM", **keys))
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(with_markers(tmp_path / "adapter"))
    trained = logits_after_training(monkeypatch, tokens := torch.tensor([[5, 97, 98, 103]]))
    train(tmp_path / "still", model_name_or_path=tmp_path / "adapter", max_steps=1, **chat | {"learning_rate": 0})
    assert_gives(model, tokens, trained[0])
    train(tmp_path / "run", model_name_or_path=tmp_path / "adapter", max_steps=2, **chat)
    assert_gives(AutoModelForCausalLM.from_pretrained(tmp_path / "run/final"), tokens, trained[1])
    assert_gives(longctx.load_adapter(tmp_path / "run/adapter"), tokens, trained[1])


@pytest.mark.parametrize("seed", range(4))
def test_shared_rows_are_those_that_comparing_every_pair_finds(seed):
    generator = torch.Generator().manual_seed(seed)
    matrix = 5 + torch.randn(3000, 48, generator=generator)
    copies, originals = torch.randperm(3000, generator=generator)[:80].chunk(2)
    matrix[copies] = matrix[originals] + seed * 1e-3 * torch.randn(40, 48, generator=generator)
    tokens = torch.randperm(3000, generator=generator)[:1500]
    near = (torch.cdist(matrix[tokens].double(), matrix.double()) < 0.1).sum(1) > 1
    assert near.any()
    assert sorted(shared_rows(matrix, tokens)) == sorted(tokens[near].tolist())


@pytest.mark.hub
def test_a_real_models_ordinary_tokens_are_not_taken_for_untrained():
    name = "HuggingFaceTB/SmolLM2-135M"
    with open(json.__file__) as source:
        tokens = AutoTokenizer.from_pretrained(name)(source.read(), return_tensors="pt").input_ids.unique()
    assert len(tokens) > 500
    assert shared_rows(AutoModelForCausalLM.from_pretrained(name).lm_head.weight.detach(), tokens) == []
