from collections import Counter

import numpy as np
import pytest

from longctx.cli import main
from longctx.config import Recipe, Source
from longctx.data.steps import Steps
from tests.data.loading import lines, read
from tests.training.runs import flags, save_model


@pytest.fixture
def sources(tmp_path):
    """Token 5 in a few short documents, and token 6 in many long ones."""
    for token, count, length in ((5, 30, 4), (6, 400, 15)):
        (tmp_path / f"{token}.jsonl").write_text(lines(*[{"input_ids": [token] * length}] * count))
    return [Source(path=str(tmp_path / "5.jsonl"), weight=3), str(tmp_path / "6.jsonl")]


def steps(mix, rank=0, ranks=1, **keys):
    return Steps(mix, Recipe(model_name_or_path="m", **keys), rank, ranks)


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("max_steps", [100, None])
def test_weights_are_shares_of_the_tokens_in_any_stretch_of_a_run(sources, packing, max_steps):
    taken = steps(read(sources, packing=packing), max_steps=max_steps)
    tokens = Counter(token for step in taken for token in step.micro_batches[0].inputs["input_ids"][0].tolist())
    assert tokens[5] / tokens.total() == pytest.approx(0.75, abs=0.02)


def test_no_row_of_a_dataset_comes_again_before_all_have_come(sources):
    mix = read(sources)
    order = np.concatenate([mix.order(epoch) for epoch in range(5)])
    long_rows = [row for row in order if len(mix.rows[row]) == 1]
    assert len(set(long_rows[:400])) == 400 < len(long_rows)


def test_a_step_has_the_same_rows_on_any_number_of_ranks_and_from_any_start(sources):
    mix = read(sources)
    alone = list(steps(mix, gradient_accumulation_steps=6, max_steps=80))
    shared = [list(steps(mix, rank, 3, gradient_accumulation_steps=2, max_steps=80).after(65)) for rank in range(3)]
    for one, *parts in zip(alone[65:], *shared, strict=True):
        assert all(part.documents.tolist() == one.documents.tolist() for part in parts)
        assert sum(batch.targets for part in parts for batch in part.micro_batches) == one.targets


def test_the_digest_follows_the_tokens_and_not_the_files(load):
    rows = [{"text": "a"}, {"text": "b"}]
    digest = load({"a.jsonl": lines(*rows)}).digest()
    assert load({"b.csv": "text\na\nb"}).digest() == digest
    assert load({"a.jsonl": lines(*rows[::-1])}).digest() != digest


def test_longctx_data(tmp_path, capsys):
    rows = [
        {"prompt": "[red]Q:", "completion": "yes"},
        {"prompt": "Q", "completion": ""},
        {"prompt": "", "completion": "a"},
    ]
    (tmp_path / "d.jsonl").write_text(lines(*rows, {"prompt": "a" * 96, "completion": "b", "id": 7}))
    keys = flags(model_name_or_path=save_model(tmp_path / "m"), dataset=tmp_path / "d.jsonl", max_length=16)
    assert main(["data", *keys, "--overlong", "drop"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "2 documents, 15 tokens kept, 6 supervised, 102 dropped" in printed
    assert "(documents: 1 dropped as too long, 1 dropped with no target) columns not used: id (1)" in printed
    assert "1 rows of 16 tokens, 93.8% full" in printed
    assert f"up to 4 1 {'#' * 40} up to 8 0 up to 16 1 #" in printed
    assert printed.endswith("<s> [ r e d ] Q :[[y e s </s>]]")
