"""Datasets as Python objects, shares of their rows, and training on prompts."""

import gc
import itertools

import datasets
import pytest

from longctx.config import LoadedSource, Source
from longctx.data import cache
from longctx.data.report import summary
from longctx.errors import UserError
from tests.data.loading import ids, lines, read, targets, texts
from tests.data.published import TOOLS, answer, calling, result, tokenizer_for, user
from tests.training.runs import write_rows

ROWS = [{"text": f"row {number}", "id": number} for number in range(40)]


def loaded(rows, **keys):
    return LoadedSource(path="a Dataset", rows=rows, **keys)


def framed(rows):
    return sorted(f"<s>{row['text']}</s>" for row in rows)


def test_a_dataset_gives_the_tokens_of_its_file(load):
    rows = [
        {"messages": [user(1), calling(1), result(1), answer(1)], "tools": TOOLS},
        {"messages": [user(2), answer(2)]},
    ]
    keys = {"max_length": 9999, "tokenizer": tokenizer_for("qwen2_5")}
    want, table = ids(load({"a.jsonl": lines(*rows)}, **keys)), datasets.Dataset.from_list(rows)
    for dataset in (table, table.with_format("torch"), table.with_transform(dict), table.to_iterable_dataset()):
        assert ids(read(loaded(dataset), **keys)) == want


def test_a_dataset_is_read_as_indexing_it_would_show_it():
    table = datasets.Dataset.from_list(ROWS[:5])
    shouting = table.with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    for view in (table, table.shuffle(seed=1), table.select([3, 1]), shouting):
        assert texts(read(loaded(view))) == [f"<s>{row['text']}</s>" for row in view]
    masked = datasets.Dataset.from_list([{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}])
    assert read(loaded(masked.with_format("torch", ["input_ids"]))).targets.sum() == 2


def test_the_cache_follows_the_contents_and_not_the_fingerprint(capsys):
    one, again, other = (datasets.Dataset.from_dict({"text": [text]}) for text in ("cached", "cached", "edited"))
    other._fingerprint, again._fingerprint = one._fingerprint, "another"
    assert [texts(read(loaded(table)))[0] for table in (one, again, other)] == [
        f"<s>{text}</s>" for text in ("cached", "cached", "edited")
    ]
    assert capsys.readouterr().err.count("Tokenizing") == 2


def test_an_endless_stream_is_read_as_far_as_needed_and_leaves_nothing():
    def endless():
        yield from ({"text": str(number)} for number in itertools.count())

    mix = read(loaded(datasets.IterableDataset.from_generator(endless)), streaming=True, max_steps=3, packing=False)
    assert texts(mix) == ["<s>0</s>", "<s>1</s>", "<s>2</s>"]
    del mix
    gc.collect()
    assert not list(cache.root().glob("*.scratch"))


def test_datasets_mix_with_files_and_name_their_bad_rows(tmp_path):
    file, table = write_rows(tmp_path / "a.jsonl", ROWS[:2]), datasets.Dataset.from_list(ROWS[2:4])
    assert texts(read([str(file), loaded(table, weight=2)])) == framed(ROWS[:4])
    with pytest.raises(UserError, match="a Dataset, row 2: input_ids holds 999"):
        read(loaded(datasets.Dataset.from_dict({"input_ids": [[1, 2], [999]]})))


@pytest.mark.parametrize("size", [0.1, 0.33, 7])
def test_the_held_out_rows_are_those_of_train_test_split(tmp_path, size):
    files = [str(write_rows(tmp_path / f"{first}.jsonl", ROWS[first : first + 20])) for first in (0, 20)]
    want = datasets.Dataset.from_list(ROWS).train_test_split(size, seed=3)
    for split, held_out in (("train", False), ("test", True)):
        assert sorted(texts(read(files, test_split_size=size, seed=3, held_out=held_out))) == framed(want[split])


def test_no_text_is_split_between_the_two_and_max_length_changes_nothing(tmp_path):
    file = str(write_rows(tmp_path / "a.jsonl", [{"text": letter * 30} for letter in "abcdefgh"]))

    def letters(**keys):
        return set("".join(texts(read(file, test_split_size=0.25, **keys)))) - set("</s>")

    assert letters(held_out=True, max_length=8) == letters(held_out=True, max_length=64) == set("abcdefgh") - letters()
    assert len(letters(held_out=True)) == 2


def test_a_share_of_the_rows_is_cut_before_the_held_out_ones(tmp_path):
    source = Source(path=str(write_rows(tmp_path / "a.jsonl", ROWS)), row_share=0.26, weight=2, select_columns=["text"])
    want = datasets.Dataset.from_list(ROWS).shuffle(seed=5).select(range(10))
    training, held_out = (read(source, split_seed=5, test_split_size=2, held_out=flag) for flag in (False, True))
    assert sorted(texts(training) + texts(held_out)) == framed(want)
    assert "8 of its 40 rows" in summary(training, 16)
    assert "not used" not in summary(training, 16)


def test_a_split_that_leaves_nothing_is_refused(load):
    with pytest.raises(UserError, match="holds out 1 of 1 rows, which leaves nothing"):
        load({"book.txt": "a long text " * 9}, test_split_size=0.1)


def test_training_on_the_prompt_of_plain_rows(load):
    assert targets(load({"a.jsonl": lines({"prompt": "ab", "completion": "c"})}, completion_only_loss=False)) == [
        "abc</s>"
    ]
    row = {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1], "loss_mask": [1, 1, 1, 0]}
    assert load({"a.jsonl": lines(row)}, completion_only_loss=False)[0].labels.tolist() == [5, 6, 7, -100]


@pytest.mark.parametrize(("completion_only", "assistant_only"), list(itertools.product((True, False), repeat=2)))
def test_the_two_masks_of_a_conversation_are_anded(load, completion_only, assistant_only):
    row = {
        "prompt": [user(1), answer(1), user(2)],
        "completion": [answer(2), user(3), answer(3, weight=0), user(4), answer(4)],
    }
    keys = {"completion_only_loss": completion_only, "assistant_only_loss": assistant_only}
    mix = load({"a.jsonl": lines(row)}, 999, tokenizer=(tokenizer := tokenizer_for("qwen2_5")), **keys)
    (text,), (trained,) = texts(mix, tokenizer), targets(mix, tokenizer)
    if assistant_only:
        assert trained == "".join(f"OWN_answer{n}<|im_end|>" for n in (1, 2, 4)[completion_only:])
    else:
        start = text.index("OWN_answer2") if completion_only else len("<|im_start|>")
        assert trained == text[start:].replace("OWN_answer3<|im_end|>", "")
