import pytest

from longctx.data.documents import Status
from longctx.errors import UserError
from tests.data.loading import ids, lines, targets, texts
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
    assert (corpus.statuses.tolist(), corpus.dropped_tokens) == ([Status.NO_TARGET, Status.TRUNCATED], 9 + 4)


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
        ('{"instruction": "a", "output": "b", "history": 3}', "history must be"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "argv": {}}]}]}', "has 'argv' where"),
        ('{"text": ["a"]}', "text must be a string"),
        ('{"text": "\\ud83d"}', "surrogate"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "set chat_template"),
        ('{"messages": ["a"]}', "list of objects"),
        ('{"messages": [{"content": "a"}]}', "needs a role"),
        ('{"messages": [{"role": "user", "text": "a"}]}', "needs content"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "type 'image'"),
        ('{"input_ids": [1, 2], "completion_mask": [0, 2]}', "completion_mask must be a list that holds only 0 and 1"),
        ('{"input_ids": [1, 2], "loss_mask": [1]}', "1 loss_mask for 2 input_ids"),
        ('{"input_ids": [1, 2], "mask": [0, 1]}', "cannot tell what 'mask' says"),
        ('{"input_ids": [1, 2], "seq_lengths": [1]}', "seq_lengths"),
        ('{"text": "a", "loss_mask": [0, 1]}', "loss_mask marks tokens"),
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
        load({"0.jsonl": '{"text": "fine"}', "a.jsonl": "\n\n" + line})


def test_a_named_column_that_is_missing_is_an_error(load):
    with pytest.raises(UserError, match="columns names 'lables', but the row has 'input_ids', 'mine'"):
        load({"a.jsonl": lines({"input_ids": [5, 6], "mine": [5, 6]})}, columns={"labels": "lables"})
