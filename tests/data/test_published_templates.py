"""Every chat template in the installed TRL, against what its conversations say and against TRL's generation markers.

`pytest -s -n0 tests/data/test_published_templates.py` prints the counts.
"""

import copy
import itertools
import json
import re
from collections import Counter

import numpy as np
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from longctx.data.chat import ChatFormat
from longctx.errors import UserError
from tests.data.published import CONVERSATIONS, NAMES, render, source, tokenizer_for

# Where the targets differ from TRL's: who trains the text, the templates, the text, and why that is right.
EXPLAINED = [
    ("TRL", ".*", r"\s+", "white space after the stop token, which the model never gets to write"),
    ("TRL", "phi", r"\n?<\|eos\|>", "an EOS after the stop token, likewise"),
    ("TRL", "glm|nemotron", "(<think>)?</think>", "empty reasoning, which the prompt holds when thinking is off"),
    ("longctx", "deepseek", r"<\|eos\|>", "an EOS added to a last call, which the template leaves open"),
    ("longctx", "qwen3", "\n", "the line break that the model writes between the prompt's <think> and </think>"),
    ("longctx", "qwen3_5_nothink|laguna", r"\s*OWN_reasoning\d\s*</think>\s*", "reasoning, which TRL does not train"),
]


@pytest.fixture(scope="module")
def counts():
    yield (counts := Counter())
    print("", *(f"{count:6} {what}" for what, count in sorted(counts.items())), sep="\n")


@pytest.mark.parametrize("name", NAMES)
def test_the_model_learns_what_it_writes_and_nothing_that_it_is_given(name, counts):
    tokenizer = tokenizer_for(name)
    chat, twin = ChatFormat(tokenizer), name.removesuffix("_training") + "_training"
    counts["templates"] += 1
    for title, row in CONVERSATIONS.items():
        counts["conversations"] += 1
        try:
            text, spans, left_out = render(chat, row)
        except UserError as error:
            assert title != "plain"
            assert str(error).startswith("the chat template fails")  # noqa: PT017
            assert not list(marked_by(source(name), tokenizer, row))
            counts["conversations that the template itself refuses"] += 1
            continue

        is_target = mask(spans, len(text))
        for word in re.finditer(r"(OWN|GIVEN)_\w+", text):
            assert set(is_target[word.start() : word.end()]) == {word[1] == "OWN"}, (title, word[0])
        lost = {word for word in re.findall(r"(?:OWN|GIVEN)_\w+", str(row["messages"])) if word not in text}
        assert len(lost) <= sum(left_out.values()), title
        assert lost or left_out.keys() <= {"tools"}, title
        counts["conversations with something left out, and counted"] += bool(left_out)
        if title == "inline reasoning" or (title == "reasoning" and "</think>" in source(name)):
            assert "OWN_reasoning2" not in lost, title
        if "tool_calls" not in left_out:
            assert re.search(r"(>|\])\Z", text[: spans[-1][1]]), f"{title} does not learn to stop"

        if twin in NAMES and "tool_calls" not in left_out:
            # longctx adds the stop token that a template leaves out at the very end.
            same = (spans for theirs, spans in marked_by(source(twin), tokenizer, row) if is_same(text, theirs))
            if (marked := next(same, None)) is None:
                counts["conversations that the twin renders otherwise"] += 1
                continue
            reasons = set(differences(name, text, is_target, mask(marked, len(text))))
            counts["conversations compared with a twin"] += 1
            counts["conversations compared with a twin: the same but for white space after the stop"] += reasons <= {
                EXPLAINED[0][3]
            }
            counts.update(f"differences: {reason}" for reason in reasons)


def marked_by(template, tokenizer, row):
    """Yield transformers' own rendering and generation spans, for each form of the messages that the template takes."""
    for as_text, as_parts, no_content in itertools.product((False, True), (False, True), ("", None)):
        messages = copy.deepcopy(row["messages"])
        for message in messages:
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]
            for call in message.get("tool_calls", ()) if as_text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            content = message["content"] or no_content
            message["content"] = [{"type": "text", "text": content}] if as_parts else content
        try:
            (text,), spans = render_jinja_template(
                [messages],
                tools=row.get("tools"),
                chat_template=template,
                return_assistant_tokens_mask="endgeneration" in template,
                **tokenizer.special_tokens_map,
            )
        except Exception:
            continue
        if "GIVEN_question1" in text:
            yield text, spans and spans[0]


def is_same(ours, theirs):
    return ours == theirs or (ours.startswith(theirs.rstrip()) and re.fullmatch(r"<\|\w+\|>", ours[len(theirs) :]))


def mask(spans, length):
    is_target = np.zeros(length, bool)
    for start, end in spans:
        is_target[start:end] = True
    return is_target


def differences(name, text, ours, theirs):
    """Yield the reason for each stretch that only one side trains."""
    for (we, they), places in itertools.groupby(range(len(text)), lambda place: (ours[place], theirs[place])):
        if we != they:
            piece, who = "".join(text[place] for place in places), "longctx" if we else "TRL"
            reasons = [
                r for w, names, what, r in EXPLAINED if w == who and re.match(names, name) and re.fullmatch(what, piece)
            ]
            assert reasons, f"only {who} trains {piece!r}"
            yield reasons[0]
