"""Each turn is trained in the context that it has at inference. The oracle is a row for each turn."""

import functools
from datetime import datetime

import numpy as np
import pytest

from longctx.config import Source
from longctx.data.documents import Document, Encoder
from longctx.data.documents.branches import merged, truncated, unshared
from longctx.data.report import summary
from longctx.data.rows import Reading, Record
from longctx.data.steps import micro_batch
from longctx.errors import UserError
from tests.data.loading import documents, lines, predictions, sequences
from tests.data.published import NAMES, TOOLS, answer, calling, result, source, tokenizer_for, user

FORGETFUL = ["qwen3", "qwen3_5_think", "gptoss", "glm4moe", "deepseek_r1_distill", "deepseekv3_v5", "gemma4_v10"]
THREE_TURNS = [
    {"role": "system", "content": "GIVEN_system"},
    *(message for n in range(3) for message in (user(n), answer(n, reasoning_content=f"OWN_reasoning{n}"))),
]


@functools.cache
def encoder(name, every_turn):
    tokenizer = tokenizer_for(name)
    return Encoder(tokenizer, len(tokenizer), 10**7, "error", reading=Reading(every_turn=every_turn))


def encode(name, row, every_turn=True):
    (outcome,) = encoder(name, every_turn).encode([Record("-", "-", row)], Source(path="-"), datetime(2025, 1, 1))
    return outcome.fitted.document


def a_row_for_each_turn(name, row):
    """Each trained turn as the last and only target of a conversation of its own."""
    messages, rows = row["messages"], []
    for number, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight", 1):
            earlier = [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages[:number]]
            document = encode(name, row | {"messages": [*earlier, message]}, every_turn=False)
            rows += sequences(document) if len(document.input_ids) else []
    return rows


def random_conversation(rng, rounds, calls):
    def reasoning():
        return {"reasoning_content": f"OWN_reasoning{rng.integers(99)}"} if rng.random() < 0.6 else {}

    messages = [{"role": "system", "content": "GIVEN_system"}] * int(rng.integers(2))
    for number in range(rounds):
        messages.append(user(number))
        for call in range(rng.integers(calls + 1)):
            messages += [calling(call, **reasoning()), result(call)]
        spelled = {"content": f"OWN_answer{number} <|im_end|> é"} if rng.random() < 0.2 else {}
        messages.append(answer(number, weight=int(rng.random() < 0.9), **reasoning(), **spelled))
    return messages + [user(99)] * int(rng.integers(2))


@pytest.mark.parametrize("inline", [False, True])
def test_qwen3s_turns_follow_their_own_generation_prompts(inline):
    tokenizer, rows, messages = tokenizer_for("qwen3"), [], THREE_TURNS
    for number in (2, 4, 6):
        prompt = tokenizer.apply_chat_template(messages[:number], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(messages[: number + 1])["input_ids"][:-1]  # without the last line break
        rows.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]})
    if inline:
        think = "<think>\n{reasoning_content}\n</think>\n\n{content}".format_map
        messages = [answer(0, content=think(m)) if m["role"] == "assistant" else m for m in messages]
    document = encode("qwen3", {"messages": messages})
    assert predictions(sequences(document)) == predictions(rows)
    distinct = {tuple(row["input_ids"][: end + 1]) for row in rows for end in range(len(row["input_ids"]))}
    assert len(document.input_ids) == len(distinct) + 1 + 2  # the last line break, and the token that a branch repeats


@pytest.mark.parametrize("name", FORGETFUL)
def test_random_conversations(name):
    """The long ones are spliced."""
    rng = np.random.default_rng(0)
    for rounds, calls in [(3, 0), (2, 2), (3, 1), (16, 0), (2, 14), (8, 2)]:
        row = {"messages": random_conversation(rng, rounds, calls), "tools": TOOLS}
        row |= {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
        assert predictions(sequences(encode(name, row))) == predictions(a_row_for_each_turn(name, row))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if "think" in source(name) or "reasoning" in source(name)])
def test_every_published_template_that_knows_reasoning(name):
    rng = np.random.default_rng(1)
    for rounds, calls in [(3, 0), (3, 2), (12, 1)]:
        row = {"messages": random_conversation(rng, rounds, calls), "tools": TOOLS * bool(calls)}
        row |= {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
        try:
            encode(name, row, every_turn=False)
        except UserError:  # the template refuses it
            continue
        if encoder(name, True).chat._default.grammar.knows_reasoning:
            assert predictions(sequences(encode(name, row))) == predictions(a_row_for_each_turn(name, row))


def test_a_rounds_calls_lie_in_the_branch_of_its_answer():
    chain = [m for n in range(3) for m in (calling(n, reasoning_content=f"R{n}"), result(n))]
    row = {"messages": [user(1), *chain, answer(1, reasoning_content="R"), user(2), answer(2)], "tools": TOOLS}
    assert len(encode("qwen3", row).branches) == 1


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_a_greeting_before_the_first_question_is_trained_once(name):
    """Qwen3.5's template refuses a conversation that has no question yet."""
    document = encode(name, {"messages": [answer(9), *THREE_TURNS[1:]]})
    trained = tokenizer_for(name).decode(document.labels[document.labels >= 0])
    assert [trained.count(word) for word in ("OWN_answer9", "OWN_answer0", "OWN_reasoning0", "GIVEN")] == [1, 1, 1, 0]


def test_thinking_is_turned_on_for_a_whole_conversation():
    """Gemma 4's switch changes the system prompt, after which turns would have nothing in common."""
    row = {"messages": [*THREE_TURNS[:-1], answer(2)]}
    thinking = row | {"chat_template_kwargs": {"enable_thinking": True}}
    assert predictions(sequences(encode("gemma4", row))) == predictions(a_row_for_each_turn("gemma4", thinking))


def test_gemma_4s_text_beside_a_call_still_follows_the_result():
    messages = [user(1), calling(1, content="Found.", reasoning_content="R"), result(1), user(2), answer(2)]
    decode = tokenizer_for("gemma4_v10").decode
    rows = sequences(encode("gemma4_v10", {"messages": messages, "tools": TOOLS}))
    (row,) = (row for row in rows if "Found." in decode([label for label in row["labels"] if label >= 0]))
    assert "GIVEN_result1" in decode(row["input_ids"]).partition("Found.")[0]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "phi3"])
def test_a_template_without_reasoning_gives_the_same_tokens_as_ever(name):
    row = {"messages": [user(1), answer(1), user(2), answer(2), user(3)]}
    assert sequences(encode(name, row)) == sequences(encode(name, row, every_turn=False))


@pytest.mark.parametrize("shape", ["rounds", "reasoned calls", "bare calls"])
def test_the_work_grows_no_faster_than_the_conversation(shape, monkeypatch):
    def work(turns):
        tokenizer, sizes = tokenizer_for("qwen3"), []
        apply = tokenizer.apply_chat_template
        monkeypatch.setattr(tokenizer, "apply_chat_template", lambda m, **k: sizes.append(len(m)) or apply(m, **k))
        step = {
            "rounds": [answer(1, reasoning_content="R"), user(2)],
            "reasoned calls": [calling(1, reasoning_content="R"), result(1)],
            "bare calls": [calling(1), result(1)],
        }[shape]
        record = Record("-", "-", {"messages": [user(1), *step * turns, answer(1), user(2), answer(2)]})
        chat = Encoder(tokenizer, len(tokenizer), 10**7, "error")
        (outcome,) = chat.encode([record], Source(path="-"), datetime(2025, 1, 1))
        return np.array([sum(sizes), len(outcome.fitted.document.input_ids)])

    assert (work(160) < 4.4 * work(40)).all()


def test_distinct_tokens_count_towards_max_length(load):
    files, tokenizer = {"a.jsonl": lines({"messages": THREE_TURNS})}, tokenizer_for("qwen3")
    whole = encode("qwen3", {"messages": THREE_TURNS})
    keys, length = {"tokenizer": tokenizer}, len(whole.input_ids)
    mix = load(files, length, **keys)
    assert sequences(mix[0]) == sequences(whole)
    assert "each trained as it was generated: 2," in summary(mix, length)
    assert "leaves out" not in summary(mix, length)
    with pytest.raises(UserError, match=f"{length} tokens do not fit .* unless reasoning_turns is last"):
        load(files, length - 1, **keys)

    first_turn = predictions(a_row_for_each_turn("qwen3", {"messages": THREE_TURNS[:3]}))
    (cut,) = documents(load(files, whole.branches[0, 1] + np.diff(whole.branches[:, 0]).item(), "truncate", **keys))
    assert predictions(sequences(cut)) == first_turn


def test_merging_and_truncating_random_sequences():
    rng = np.random.default_rng(0)
    for _ in range(200):
        trunk, rows = rng.integers(3, size=12), []
        for turn in range(4):  # each has targets of its own
            ids = np.concatenate([trunk[: rng.integers(13)], rng.integers(3, size=rng.integers(1, 5))])
            is_target = (np.arange(len(ids)) % 4 == turn) & (rng.random(len(ids)) < 0.7)
            rows.append(Document(ids, np.where(is_target, ids, -100)))
        document = merged(Document(trunk, np.full(12, -100)), ((0, row) for row in rows))
        wanted = predictions(sequences(row)[0] for row in rows)
        assert predictions(sequences(document)) == wanted
        assert predictions(sequences(unshared(document))) == wanted
        assert document.targets == wanted.total()

        cut = truncated(document, length := int(rng.integers(1, len(document.input_ids) + 1)))
        assert len(cut.input_ids) == length
        assert predictions(sequences(cut)) <= wanted

        inputs = micro_batch([document], packing=True).inputs
        positions = inputs["position_ids"][0]
        assert (positions[document.branches[:, 0]].numpy() == document.branches[:, 1]).all()
        if document.branches[:, 1].any():
            forks = positions[inputs["branch_starts"][0]]
            assert (forks.diff() >= 0).all()
            assert ((forks >= 1) & (forks <= 12)).all()
