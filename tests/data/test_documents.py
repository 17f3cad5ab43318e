import json

import pytest

from longctx.config import UserError
from longctx.data.corpus import Corpus
from longctx.data.documents import Encoder
from longctx.data.sources import find_files
from tests.tokenizer import character_tokenizer


@pytest.fixture
def load(tmp_path):
    def load(files, max_length=16, overlong="error", tokenizer=None):
        folder = tmp_path / f"data [{len(list(tmp_path.iterdir()))}]"
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Corpus(find_files([str(folder)]), Encoder(tokenizer or character_tokenizer(), 97, max_length, overlong))

    return load


def ids(corpus):
    return [corpus[i].input_ids.tolist() for i, length in enumerate(corpus.lengths) if length]


def texts(corpus):
    return ["".join(character_tokenizer().convert_ids_to_tokens(document)) for document in ids(corpus)]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_a_text_file_is_one_document_and_hidden_files_are_not_data(load):
    files = {"b.py": "x\n\ny", "sub/a.txt": "z", ".DS_Store": b"\0", ".git/config": "no", "empty.txt": " \n"}
    assert texts(load(files)) == ["<s>x\n\ny</s>", "<s>z</s>"]


def test_long_text_is_split_and_loses_no_token(load):
    assert texts(load({"a.txt": "abcdefgh"}, max_length=4)) == ["<s>abc", "defg", "h</s>"]


def test_special_tokens_are_not_doubled(load):
    assert texts(load({"a.txt": "<s>a</s>"})) == ["<s>a</s>"]
    assert texts(load({"a.txt": "a"}, tokenizer=character_tokenizer("$A </s>"))) == ["a</s>"]


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "a\r\nb", "b.TXT": "\ufeffc"},
        {"a.jsonl": '{"text": "a\\nb"}\n{"text": "c"}'},
        {"a.jsonl.txt": '{"text": "a\\nb"}\n{"text": "c"}'},
        {"A.JSONL": '\ufeff{"text": "a\\nb", "id": 1}\r\n\r\n{"id": [], "text": "c"}\r\n\r\n'},
    ],
)
def test_as_users_save_it(load, files):
    assert texts(load(files)) == ["<s>a\nb</s>", "<s>c</s>"]


def test_input_ids_are_taken_as_given(load):
    rows = lines(
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7], "text": "ignored"},
        {"input_ids": [0, 8, 9, 0], "attention_mask": [0, 1, 1, 0]},
        {"input_ids": [10, 11, 12, 13], "position_ids": [0, 1, 0, 1]},
        {"input_ids": [5, 6], "labels": [5, -100]},
    )
    corpus = load({"a.jsonl": rows})
    assert ids(corpus) == [[5, 6, 7], [8, 9], [10, 11], [12, 13]]
    assert (corpus[0].labels.tolist(), corpus[1].labels, corpus.dropped_tokens) == ([-100, -100, 7], None, 2)


@pytest.mark.parametrize(("overlong", "kept", "dropped"), [("drop", [], 5), ("truncate", [[1, 2, 3]], 2)])
def test_overlong_rows(load, overlong, kept, dropped):
    corpus = load({"a.jsonl": lines({"input_ids": [1, 2, 3, 4, 5]}, {"input_ids": [6, 7]})}, 3, overlong)
    assert (ids(corpus), corpus.dropped_tokens) == ([*kept, [6, 7]], dropped)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a",}', "not valid JSON"),
        ('["a"]', "JSON object"),
        ('{"messages": []}', r"has messages \(list\)"),
        ('{"text": null}', '"text" string'),
        ('{"text": "\\ud83d"}', "surrogate"),
        ('{"input_ids": [1, 2], "completion_mask": [0, 1]}', "completion_mask"),
        ('{"input_ids": [1, 97]}', "holds 97"),
        ('{"input_ids": [1, 2.5]}', "whole numbers"),
        ('{"input_ids": [1, 2], "labels": [1]}', "1 labels for 2 input_ids"),
        ('{"input_ids": [1, 2], "labels": [1, -1]}', "labels holds -1"),
        ('{"input_ids": [1, 2], "position_ids": [3, 4]}', "position_ids"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(load, line, message):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: .*{message}"):
        load({"a.jsonl": '{"text": "fine"}\n\n' + line})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "é".encode("latin-1")}, "a.txt is not UTF-8"),
        ({"a.txt": "text".encode("utf-16-le")}, "UTF-16"),
        ({"a.CSV": "text\na"}, "not supported"),
        ({"a.jsonl": "\n"}, "empty"),
        ({"a.jsonl": lines({"input_ids": [1]})}, "no document"),
        ({".hidden": "a"}, "holds no files"),
    ],
)
def test_unusable_data(load, files, message):
    with pytest.raises(UserError, match=message):
        load(files)


def test_the_cache_serves_only_the_same_files_and_settings(tmp_path, monkeypatch):
    file = tmp_path / "a.txt"

    def corpus(max_length=16, template="<s> $A"):
        return texts(Corpus([file], Encoder(character_tokenizer(template), 97, max_length, "error")))

    file.write_text("old")
    assert corpus() == ["<s>old</s>"]
    file.write_text("newer")
    assert (corpus(), corpus(4), corpus(template="$A")) == (["<s>newer</s>"], ["<s>new", "er</s>"], ["newer</s>"])
    monkeypatch.setattr("longctx.data.corpus.read_records", None)
    assert corpus() == ["<s>newer</s>"]
