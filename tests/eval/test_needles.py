import json
import re
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, GenerationMixin

from longctx.cli import main
from longctx.config import Recipe
from longctx.data.documents import Document
from longctx.eval.needles import Cell, Needles
from tests.hf.models import tiny_model
from tests.parallel.ranks import on_ranks
from tests.tokenizer import character_tokenizer
from tests.training.runs import flags, run_commands, save_model


@pytest.mark.parametrize("depth", [0, 0.3, 1])
@pytest.mark.parametrize("keys", [1, 5])
def test_the_needle_lies_at_its_depth_among_others_and_only_the_answer_counts(keys, depth):
    tokenizer = character_tokenizer()
    needles = Needles(tokenizer, Recipe(model_name_or_path="m"))
    ids, labels, _ = needles.document(Cell(4000, depth, keys), 0)
    assert (len(ids), ids[0]) == (4000, tokenizer.bos_token_id)
    text = "".join(token if len(token) == 1 else "?" for token in tokenizer.convert_ids_to_tokens(ids.tolist()))
    *hidden, asked = re.finditer(r"\nThe secret number of the (\w+) is( \d{7})", text)
    assert len({match[1] for match in hidden}) == len({match[2] for match in hidden}) == keys
    (same,) = (match for match in hidden if match[0] == asked[0])
    assert same.start() / 4000 == pytest.approx(depth, abs=0.06)
    assert "".join(tokenizer.convert_ids_to_tokens(labels[labels != -100].tolist())) == asked[2] == text[-8:]


def with_planted_answers(keys):
    """A random model finds no needle, so its own first choices become the answer, but for one miss at depth 1."""
    stock, document = tiny_model(), Needles.document

    def planted(needles, cell, sample):
        ids, labels, _ = document(needles, cell, sample)
        for place in range(len(ids) - 8, len(ids)):
            choice = stock(torch.tensor(ids[None, :place]).long()).logits[0, -1].argmax().item()
            ids[place] = labels[place] = (choice + ((cell.depth, sample, len(ids) - place) == (1, 2, 5))) % 97
        return Document(ids, labels)

    with mock.patch.object(Needles, "document", planted):
        run_commands([("eval", keys, None)])


@pytest.mark.parametrize(("ranks", "way"), [(1, "generated"), (2, "generated"), (1, "no memory"), (4, "sharded")])
def test_a_needle_is_found_only_if_every_token_is_the_first_choice(tmp_path, monkeypatch, ranks, way):
    if way == "no memory":
        monkeypatch.setattr(GenerationMixin, "generate", mock.Mock(side_effect=torch.OutOfMemoryError))
    keys = {"model_name_or_path": save_model(tmp_path / "m"), "output_dir": tmp_path, "max_length": 151}
    keys |= {"needle_lengths": 151, "needle_depths": "0,0.5,1", "needle_keys": 1, "needle_samples": 3}
    keys["sequence_parallel_size"] = 2 if way == "sharded" else 1
    GenerationConfig(do_sample=True, repetition_penalty=9.0, eos_token_id=list(range(50))).save_pretrained(
        tmp_path / "m"
    )
    on_ranks(ranks, with_planted_answers, keys) if ranks > 1 else with_planted_answers(keys)
    cells = json.loads((tmp_path / "eval/base/results.json").read_text())["needles"]
    assert [(cell["depth"], cell["accuracy"]) for cell in cells] == [(0, 1), (0.5, 1), (1, 2 / 3)]
    assert (tmp_path / "eval/base/needles.png").exists()
    agree = [answer["expected"] == answer["written"] for answer in cells[2].get("answers", [])]
    assert agree == ([True, True, False] if way == "generated" else [])


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_model_finds_what_greedy_decoding_finds(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    keys = {"needle_lengths": 200, "needle_depths": 0.5, "needle_keys": "1,4", "needle_samples": 1, "dtype": "float32"}
    assert main(["eval", *flags(model_name_or_path=name, max_length=200, output_dir=tmp_path, **keys)]) == 0
    cells = json.loads((tmp_path / "eval/base/results.json").read_text())["needles"]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    needles = Needles(AutoTokenizer.from_pretrained(name), Recipe(model_name_or_path=name))
    for cell in cells:
        document = needles.document(Cell(200, 0.5, cell["keys"]), 0)
        ids, answer = torch.tensor(document.input_ids[None]).long(), document.targets
        written = model.generate(ids[:, :-answer], max_new_tokens=answer, do_sample=False)
        assert cell["accuracy"] == torch.equal(written, ids)
    assert cells[0]["accuracy"] == 1
