import numpy as np
import pytest
from transformers import AutoTokenizer

from longctx.config import UserError
from longctx.data import tokenising
from longctx.data.documents import Fate
from longctx.data.tokenising import Tokeniser
from tests.data.loading import ids, lines, read, targets, texts
from tests.tokenizer import character_tokenizer


def test_a_text_file_is_one_document_and_hidden_files_are_not_data(load):
    files = {"b.py": "x\n\ny", "sub/a.txt": "z", ".DS_Store": b"\0", ".git/config": "no", "empty.txt": " \n"}
    assert texts(load(files)) == ["<s>x\n\ny</s>", "<s>z</s>"]


def test_long_text_is_split_and_loses_no_token(load):
    assert texts(load({"a.txt": "abcdefgh"}, max_length=4)) == ["<s>abc", "defg", "h</s>"]


def test_special_tokens_are_not_doubled(load):
    assert texts(load({"a.txt": "<s>a</s>"})) == ["<s>a</s>"]
    assert texts(load({"a.txt": "a"}, tokenizer=character_tokenizer("$A </s>"))) == ["a</s>"]


def test_input_ids_are_taken_as_given(load):
    rows = lines(
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7], "text": "ignored"},
        {"input_ids": [0, 8, 9, 0], "attention_mask": [0, 1, 1, 0]},
        {"input_ids": [10, 11, 12, 13], "position_ids": [0, 1, 0, 1]},
        {"input_ids": [5, 6], "labels": [5, -100]},
    )
    corpus = load({"a.jsonl": rows})
    assert ids(corpus) == [[5, 6, 7], [8, 9], [10, 11], [12, 13]]
    assert (corpus[0].labels.tolist(), corpus[1].labels) == ([-100, -100, 7], None)
    assert corpus.corpora[0].dropped_tokens == 2


@pytest.mark.parametrize(("overlong", "kept", "dropped"), [("drop", [], 5), ("truncate", [[1, 2, 3]], 2)])
def test_overlong_rows(load, overlong, kept, dropped):
    corpus = load({"a.jsonl": lines({"input_ids": [1, 2, 3, 4, 5]}, {"input_ids": [6, 7]})}, 3, overlong)
    assert (ids(corpus), corpus.corpora[0].dropped_tokens) == ([*kept, [6, 7]], dropped)


def test_rows_that_are_too_long_are_counted_before_they_are_refused(load):
    rows = lines(*({"input_ids": [5] * length} for length in (3, 6, 4, 9)))
    with pytest.raises(UserError, match=r"line 2: 6 tokens .* 2 of 4 documents, the longest with 9"):
        load({"a.jsonl": rows}, max_length=4)


def test_truncation_that_leaves_no_target_is_counted_as_such(load):
    rows = lines({"prompt": "abcdef", "completion": "g"}, {"prompt": "a", "completion": "bcdef"})
    (corpus,) = load({"a.jsonl": rows}, 4, "truncate").corpora
    assert (corpus.fates.tolist(), corpus.dropped_tokens) == ([Fate.NO_TARGET, Fate.TRUNCATED], 9 + 4)


@pytest.mark.parametrize(
    ("row", "columns", "text", "trained"),
    [
        ({"prompt": "1+1=", "completion": 2, "text": "no"}, None, "<s>1+1=2</s>", "2</s>"),
        ({"prompt": "<s>a", "completion": "b</s>"}, None, "<s>ab</s>", "b</s>"),
        ({"prompt": "extra", "text": "a", "labels": 3}, None, "<s>a</s>", "a</s>"),
        ({"Q": "a", "A": "b", "messages": 3}, {"prompt": "Q", "completion": "A"}, "<s>ab</s>", "b</s>"),
        (
            {"input": "a", "output": "b"},
            {"instruction": "input"},
            "<s>### Instruction:\na\n\n### Response:\nb</s>",
            "b</s>",
        ),
        ({"prompt": "a", "completion": "b", "text": "c"}, {"text": "text"}, "<s>c</s>", "c</s>"),
        (
            {"instruction": "a", "input": "b", "output": "c", "text": "no"},
            None,
            "<s>### Instruction:\na\n\n### Input:\nb\n\n### Response:\nc</s>",
            "c</s>",
        ),
    ],
)
def test_the_kind_of_row_is_recognised(load, row, columns, text, trained):
    mix = load({"a.jsonl": lines(row)}, 99, columns=columns)
    assert (texts(mix), targets(mix)) == ([text], [trained])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a",}', "not valid JSON"),
        ('["a"]', "JSON object"),
        ('{"body": "a"}', "this has 'body'; name your own in `columns`"),
        ('{"text": null}', r"has 'text' \(empty"),
        ('{"instruction": "a", "output": NaN}', r"'output' \(empty"),
        ('{"instruction": "a", "output": "b", "history": 3}', "history must be"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "args": {}}]}]}', "has 'args' where"),
        ('{"text": ["a"]}', "text must be a string"),
        ('{"text": "\\ud83d"}', "surrogate"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "set chat_template"),
        ('{"messages": ["a"]}', "list of objects"),
        ('{"messages": [{"content": "a"}]}', "needs a role"),
        ('{"messages": [{"role": "user", "text": "a"}]}', "needs content"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "type 'image'"),
        ('{"input_ids": [1, 2], "completion_mask": [0, 1]}', "completion_mask"),
        ('{"input_ids": [1, 97]}', "holds 97"),
        ('{"input_ids": [1, 2.5]}', "whole numbers"),
        ('{"input_ids": 7}', "whole numbers"),
        ('{"input_ids": [1, 2], "labels": [1]}', "1 labels for 2 input_ids"),
        ('{"input_ids": [1, 2], "labels": [1, -1]}', "labels holds -1"),
        ('{"input_ids": [1, 2], "position_ids": [3, 4]}', "position_ids"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(load, line, message):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: .*{message}"):
        load({"a.jsonl": '{"text": "fine"}\n\n' + line})


def test_a_named_column_that_is_missing_is_an_error(load):
    with pytest.raises(UserError, match="columns names 'lables', but the row has 'input_ids', 'mine'"):
        load({"a.jsonl": lines({"input_ids": [5, 6], "mine": [5, 6]})}, columns={"labels": "lables"})


def test_the_cache_serves_only_the_same_files_and_settings(tmp_path, monkeypatch):
    file = tmp_path / "a.txt"

    def corpus(max_length=16, template="<s> $A"):
        return texts(read(str(file), max_length, tokenizer=character_tokenizer(template)))

    file.write_text("old")
    assert corpus() == ["<s>old</s>"]
    file.write_text("newer")
    assert (corpus(), corpus(4), corpus(template="$A")) == (["<s>newer</s>"], ["<s>new", "er</s>"], ["newer</s>"])
    monkeypatch.setattr("longctx.data.sources.read_records", None)
    assert corpus() == ["<s>newer</s>"]


@pytest.mark.hub
def test_a_long_text_is_tokenised_in_pieces_with_the_same_result(monkeypatch):
    monkeypatch.setattr(tokenising, "_PIECE", 300)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    fragments = ["word", " ", "  ", "\n", "\n\n", "é", "漢", "12", "'s", ".", "<|im_end|>", "\t"]
    text = "".join(np.random.default_rng(0).choice(fragments, 20_000))
    tokeniser = Tokeniser(tokenizer)
    assert len(list(tokeniser._pieces(text))) > 100
    assert tokeniser.plain([text])[0].tolist() == tokenizer(text).input_ids
