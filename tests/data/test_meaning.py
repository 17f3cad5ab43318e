"""Marks and columns that change what a row means are honoured or refused, and the others are listed."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longctx.data.report import summary
from longctx.errors import UserError
from tests.data.loading import documents, ids, lines, targets, texts
from tests.data.published import tokenizer_for, trained

ASK, GOOD = {"role": "user", "content": "q"}, {"role": "assistant", "content": "good"}
BAD = GOOD | {"content": "bad"}


@pytest.fixture(params=["jsonl", "parquet"])
def read_rows(request, load):
    def read_rows(*rows, **keys):
        if request.param == "jsonl":
            return load({"a.jsonl": lines(*rows)}, 999, **keys)
        pq.write_table(pa.Table.from_struct_array(pa.array(rows)), buffer := io.BytesIO())
        return load({"a.parquet": buffer.getvalue()}, 999, **keys)

    return read_rows


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"train": False}, {"training": "false"}, {"masked": True},
     {"loss_mask": 0}, {"step_loss_mask": 0}, {"content": [{"type": "text", "text": "bad", "weight": 0}]}],
)  # fmt: skip
def test_a_message_that_is_not_to_be_learned(mark):
    assert trained("qwen2_5", [ASK, BAD | mark, ASK, GOOD]) == ["good<|im_end|>"]


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"text": "a "}, {"text": "bad <|im_end|>", "train": False}, {"text": "b"}]},
        {"content": "a badb", "train_detail": [{"begin_offset": 2, "end_offset": 4, "train": False}]},
    ],
)
def test_a_part_that_is_not_to_be_learned(message):
    assert trained("qwen2_5", [ASK, GOOD | message]) == ["a ", "b<|im_end|>"]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
@pytest.mark.parametrize("part", [{"type": "thinking", "thinking": "bad"}, {"text": "<think>\nbad\n</think>\n\n"}])
def test_reasoning_that_is_not_to_be_learned(name, part):
    learned = "".join(trained(name, [ASK, GOOD | {"content": [part | {"weight": 0}, {"text": "good"}]}]))
    assert ("good" in learned, "bad" in learned) == (True, False)


def test_marks_on_a_row_and_a_mask_of_its_messages(read_rows):
    rows = {"messages": [ASK, BAD], "weight": 0}, {"messages": [ASK, BAD, ASK, GOOD], "loss_mask": [0, 0, 0, 1]}
    mix = read_rows(*rows, tokenizer=(tokenizer := tokenizer_for("qwen2_5")))
    assert targets(mix, tokenizer) == ["good<|im_end|>"]
    assert "rows that 'weight' keeps from training: 1" in summary(mix, 999)


@pytest.mark.parametrize(
    "columns",
    [
        {"loss_mask": [0, 0, 1, 1]},
        {"Completion_Mask": [False, False, True, True]},
        {"assistant_masks": [1, 0, 1, 1], "completion_mask": [0, 1, 1, 1]},
        {"labels": [5, -100, 7, 8], "loss_weights": [0.0, 1.0, 1.0, 1.0]},
        {"prompt_length": 2, "attention_mask": [True] * 4},
    ],
)
def test_a_mask_beside_input_ids(read_rows, columns):
    (document,) = documents(read_rows({"input_ids": [5, 6, 7, 8], **columns}))
    assert document.labels.tolist()[1:] == [-100, 7, 8]


def test_trls_packed_rows_and_a_boolean_attention_mask(read_rows):
    row = {"input_ids": [5, 6, 7, 8, 9, 0], "seq_lengths": [2, 3], "attention_mask": [True] * 5 + [False]}
    assert ids(read_rows(row)) == [[5, 6], [7, 8, 9]]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (
            {"instruction": "i", "context": "c", "response": "o"},
            "### Instruction:\ni\n\n### Input:\nc\n\n### Response:\no",
        ),
        ({"prompt": "p:", "context": ["c", "d"], "system": "s", "completion": "o"}, "s\n\nc\n\nd\n\np:o"),
        ({"prompt": "c p:", "context": "c", "completion": "o"}, "c p:o"),
    ],
)
def test_context_is_given_to_the_model_once(read_rows, row, text):
    mix = read_rows(row)
    assert (texts(mix), targets(mix)) == ([f"<s>{text}</s>"], ["o</s>"])


def test_context_goes_before_a_conversations_first_question(read_rows):
    mix = read_rows(
        {"messages": [ASK, GOOD], "context": "The tower."}, tokenizer=(tokenizer := tokenizer_for("qwen2_5"))
    )
    assert "user\nThe tower.\n\nq<|im_end|>" in texts(mix, tokenizer)[0]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": [ASK, BAD], "label": False}, "label"),
        ({"prompt": "q", "completion": "bad", "label": "0"}, "label"),
        ({"messages": [ASK, GOOD], "rejected": [BAD]}, "rejected"),
        ({"messages": [ASK, GOOD], "images": ["a.jpg"]}, "images"),
        ({"messages": [ASK | {"images": ["a.jpg"]}, GOOD]}, "images"),
        ({"messages": [ASK, GOOD | {"mask": True}]}, "mask"),
        ({"messages": [ASK, GOOD | {"weight": 0.5}]}, "weight"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_until_it_is_ignored(read_rows, row, name):
    with pytest.raises(UserError, match=f" 1: .*{name}"):
        read_rows(row, tokenizer=tokenizer_for("qwen2_5"))
    assert len(ids(read_rows(row, tokenizer=tokenizer_for("qwen2_5"), ignore_columns=[name]))) == 1


def test_the_chosen_answers_train_if_they_are_named(read_rows):
    row = {"prompt": "q", "chosen": "good", "rejected": "bad"}
    with pytest.raises(UserError, match="chosen and rejected, which is preference data"):
        read_rows(row)
    assert targets(read_rows(row, columns={"completion": "chosen"})) == ["good</s>"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_row_with_no_completion_does_not_fall_back_to_its_text(read_rows, order):
    rows = [
        {"prompt": "q", "completion": "a", "text": "q a"},
        {"prompt": "secret", "completion": None, "text": "secret"},
    ]
    mix = read_rows(*rows[::order])
    assert targets(mix) == ["a</s>"]
    assert "1 dropped with no target" in summary(mix, 999)
    assert "rows with nothing in 'completion': 1" in summary(mix, 999)


def test_a_file_has_one_kind_of_row(load):
    rows = [{"text": "a"}, {"prompt": "b", "completion": "c"}]
    for order in (1, -1):
        with pytest.raises(UserError, match=r"line 2: this row has .* one kind of row"):
            load({"a.jsonl": lines(*rows[::order])})
    assert targets(load({"a.jsonl": lines(rows[0]), "b.jsonl": lines(rows[1])})) == ["a</s>", "c</s>"]


def test_unused_columns_and_keys_are_listed_also_from_the_cache(read_rows):
    row = {"messages": [ASK | {"name": "Ann"}, GOOD | {"score": 7}], "id": 1, "text": "q good", "images": []}
    for _ in range(2):
        said = summary(read_rows(row, row, tokenizer=tokenizer_for("qwen2_5")), 999)
        assert "columns not used: id (2), text (2)\n  message keys not used: name (2), score (2)\n" in said


def test_a_mix_knows_the_ids_that_it_reads_and_trains(load):
    files = {
        "a.jsonl": lines({"input_ids": [9, 6, 7], "labels": [9, -100, 8]}),
        "b.jsonl": lines({"input_ids": [4, 5]}),
    }
    mix = load(files)
    assert (mix.token_ids().tolist(), mix.target_ids().tolist()) == ([4, 5, 6, 7, 9], [5, 8])
