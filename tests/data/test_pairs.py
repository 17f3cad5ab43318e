"""Preference rows. The oracle for their tokens is TRL's DPOTrainer."""

import csv
import io
import json
from types import SimpleNamespace

import datasets
import pytest
from accelerate import PartialState
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from trl import DPOTrainer

from longctx.data.report import summary
from longctx.errors import UserError
from tests.data.loading import documents, lines, sequences
from tests.data.published import TOOLS, answer, calling, result, tokenizer_for, user

SYSTEM = {"role": "system", "content": "GIVEN_system"}
HISTORY = [SYSTEM, user(1), answer(1), user(2)]
GOOD, BAD = answer(2, content="It is blue."), answer(2, content="It is green, I think.")


@pytest.fixture
def pairs(load):
    """Reads rows, and returns each pair's two sequences."""

    def pairs(*rows, tokenizer=None, max_length=9999, overlong="error", **keys):
        mix = load({"a.jsonl": lines(*rows)}, max_length, overlong, tokenizer=tokenizer, objective="dpo", **keys)
        return [sequences(document) for document in documents(mix)]

    return pairs


def as_trl(rows, tokenizer):
    PartialState()
    settings = SimpleNamespace(dataset_num_proc=None, max_length=None)
    prepared = DPOTrainer._prepare_dataset(
        SimpleNamespace(_tokenizer=tokenizer), datasets.Dataset.from_list(rows), tokenizer, settings, "train"
    )
    PartialState._reset_state()
    return [
        [
            {"input_ids": row["prompt_ids"] + row[side], "labels": [-100] * len(row["prompt_ids"]) + row[side]}
            for side in ("chosen_ids", "rejected_ids")
        ]
        for row in prepared
    ]


def word_tokenizer():
    """Its tokens merge across the end of a prompt, and it puts nothing before a text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator(["The sky is blue green bluer\n\n"] * 9, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


@pytest.mark.parametrize("implicit", [False, True])
def test_plain_rows_have_trls_tokens(pairs, implicit):
    triples = [
        ("The sky is", " blue", " green"),
        ("The sky is ", "blue", "?"),
        ("The sky is blue", "r", " green"),
        ("The sky\n\n", "is blue", "is green"),
        ("The sky is", " blue</s>", ""),
        ("The", " sky", " is"),
        ("The sky", " is", " is"),
    ]
    rows = [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in triples]
    if implicit:
        rows = [{"chosen": p + c, "rejected": p + r} for p, c, r in triples]
    assert pairs(*rows, tokenizer=(tokenizer := word_tokenizer())) == as_trl(rows, tokenizer)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "gemma3", "phi3", "gptoss"])
@pytest.mark.parametrize("implicit", [False, True])
def test_conversations_have_trls_tokens(pairs, name, implicit):
    row = {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]}
    if implicit:
        row = {"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]}
    assert pairs(row, tokenizer=(tokenizer := tokenizer_for(name))) == as_trl([row], tokenizer)


@pytest.mark.hub
def test_a_real_tokenizer_gives_trls_tokens(pairs):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [
        {"prompt": [user(1)], "chosen": [GOOD | {"content": text}], "rejected": [BAD]} for text in ("\nA", " é", "")
    ]
    plain = [{"prompt": prompt, "chosen": "blue", "rejected": " green"} for prompt in ("It is ", "It is\n\n", "It")]
    for rows in (chats, plain):
        assert pairs(*rows, tokenizer=tokenizer) == as_trl(rows, tokenizer)


def test_reasoning_and_tool_calls_have_trls_tokens(pairs):
    tokenizer = tokenizer_for("qwen3")
    for chosen in (GOOD | {"reasoning_content": "R"}, calling(1)):
        row = {"prompt": [user(1)], "chosen": [chosen], "rejected": [BAD], "tools": json.dumps(TOOLS)}
        assert pairs(row, tokenizer=tokenizer) == as_trl([row], tokenizer)


def test_every_spelling_of_a_pair_gives_the_same_tokens(pairs, load):
    def sharegpt(message):
        return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}

    whole = {"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]}
    plain = {"chosen": GOOD["content"], "rejected": BAD["content"]}
    turns = {"system": SYSTEM["content"], "conversations": [*map(sharegpt, HISTORY[1:])]}
    alpaca = {
        "system": "GIVEN_system",
        "history": [["GIVEN_question1", "OWN_answer1"]],
        "instruction": "GIVEN_question2",
    }
    rows = [
        {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]},
        whole,
        whole | {"prompt": HISTORY},
        whole | {"prompt": "GIVEN_question2", "messages": whole["chosen"], "score_chosen": 8.0},  # UltraFeedback's
        plain | {"prompt": HISTORY},
        turns | {"chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)},
        turns | plain,
        {"messages": HISTORY, "chosen": GOOD, "rejected": BAD["content"]},
        {"messages": [*HISTORY, GOOD]} | plain,
        plain | alpaca,
    ]
    first, *others = pairs(*rows, tokenizer=(tokenizer := tokenizer_for("qwen2_5")))
    assert others == [first] * (len(rows) - 1)

    table = io.StringIO()
    csv.writer(table).writerows(
        [["My pairs"], ["Prompt", "Chosen", "Rejected"], map(json.dumps, (HISTORY, GOOD, [BAD]))]
    )
    assert sequences(load({"a.csv": table.getvalue()}, 999, tokenizer=tokenizer, objective="dpo")[0]) == first
    columns = {"prompt": "q", "chosen": "good", "rejected": "bad"}
    assert pairs({"q": HISTORY, "good": [GOOD], "bad": [BAD]}, tokenizer=tokenizer, columns=columns) == [first]


def test_a_tools_result_within_an_answer_is_no_target(load):
    row = {"prompt": [user(1)], "chosen": [calling(1), result(1), GOOD], "rejected": [BAD], "tools": TOOLS}
    mix = load({"a.jsonl": lines(row)}, 9999, tokenizer=(tokenizer := tokenizer_for("qwen2_5")), objective="dpo")
    trained = tokenizer.decode([label for label in sequences(mix[0])[0]["labels"] if label >= 0])
    assert "OWN_argument1" in trained
    assert trained.endswith("It is blue.<|im_end|>\n")
    assert "GIVEN" not in trained
    assert "not the assistant's, and are no targets: 1" in summary(mix, 9999)


def test_the_prompt_counts_once_and_answers_are_cut_alike(pairs):
    row = {"prompt_ids": [4, 5, 6, 7], "chosen_ids": [10, 11, 12, 13, 14, 15], "rejected_ids": [20, 21, 22]}

    def lengths(**keys):
        return [len(side["input_ids"]) for side in pairs(row, **keys)[0]]

    assert lengths(max_length=14) == [10, 7]
    with pytest.raises(UserError, match=r"14 tokens do not fit .* prompt and both answers"):
        lengths(max_length=13)
    assert lengths(max_length=12, overlong="truncate") == [8, 7]
    assert lengths(max_length=10, overlong="truncate") == [6, 6]
    with pytest.raises(UserError, match="no target"):
        lengths(max_length=6, overlong="truncate")
    each = {"max_length_counts": "longer_answer", "overlong": "truncate"}
    assert [lengths(max_length=limit, **each) for limit in (10, 8, 5)] == [[10, 7], [8, 7], [5, 5]]
    assert pairs(row, max_prompt_length=2)[0][1] == {
        "input_ids": [6, 7, 20, 21, 22],
        "labels": [-100, -100, 20, 21, 22],
    }


def test_pairs_that_cannot_teach_are_counted(load):
    row = {"prompt": [user(1)], "chosen": [GOOD], "rejected": [BAD]}
    rows = [row, row | {"rejected": [GOOD]}, row | {"rejected": None}, row | {"rejected": []}]
    mix = load({"a.jsonl": lines(*rows)}, 999, tokenizer=tokenizer_for("qwen2_5"), objective="dpo")
    for words in ("2 pairs", "2 dropped with no target", "answers are the same, which teach no preference: 1"):
        assert words in summary(mix, 999)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "objective dpo needs rows with chosen and rejected"),
        ({"question": "Why?", "chosen": "It is.", "rejected": "It is not."}, r"columns: \{prompt: question\}"),
        ({"chosen": "Yes", "rejected": "No"}, "the pair has no prompt"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "the pair has no prompt"),
        ({"prompt": "a", "chosen": ["b"], "rejected": ["c"]}, "chosen must be text, a message or a list of messages"),
        ({"messages": [user(1), answer(1)], "chosen": GOOD, "rejected": BAD}, "an answer that is not the chosen one"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "images": ["x.png"]}, "text only"),
        ({"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [9999]}, "holds 9999, outside"),
    ],
)
def test_mistakes_are_named(pairs, row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        pairs(row, tokenizer=tokenizer_for("qwen2_5"))


def test_a_supervised_run_names_the_objective(load):
    with pytest.raises(UserError, match="set objective: dpo"):
        load({"a.jsonl": lines({"prompt": "a", "chosen": "b", "rejected": "c"})})
