"""Datasets on the Hub."""

import pytest

from longctx.config import Source
from longctx.data.report import summary
from longctx.errors import UserError
from tests.data.fake_hub import FIRST, SECOND
from tests.data.loading import ids, read, texts

BODY = {"columns": {"text": "body"}}


def english(**keys):
    return Source(path="a/b", subset="en", **keys)


def test_a_name_with_subset_and_split(hub):
    assert texts(read(Source(path="a/b", subset="de", split="test[:2]"), **BODY)) == [
        f"<s>de test {n}</s>" for n in "01"
    ]
    assert texts(read(english(), **BODY))[-1] == "<s>en train 49</s>"
    with pytest.raises(UserError, match="does not exist here, and the Hub"):
        read("a/typo")


def test_streaming_reads_what_the_steps_need(hub):
    mix = read(english(), 12, streaming=True, max_steps=3, gradient_accumulation_steps=2, **BODY)
    assert texts(mix) == [f"<s>en train {number}</s>" for number in range(6)]
    assert len(ids(read(english(max_tokens=30), streaming=True, **BODY))) == 3


def test_a_new_run_takes_the_newest_commit_unless_a_revision_is_given(hub):
    assert f"revision {FIRST}" in summary(read(english(), 99, **BODY), 99)
    hub.branches["main"] = SECOND
    firsts = [texts(read(english(revision=revision), 99, **BODY))[0] for revision in (None, "v1", FIRST)]
    assert firsts == ["<s>new en train 0</s>", "<s>en train 0</s>", "<s>en train 0</s>"]


def test_a_pin_holds_also_without_the_cached_tokens(hub):
    found = read(english(), **BODY).corpora[0].found
    hub.branches["main"] = SECOND
    assert texts(read(english(), 99, pins={found.name: found.pin}, **BODY))[0] == "<s>en train 0</s>"


@pytest.mark.parametrize("keys", [{}, {"streaming": True, "max_steps": 3}])
def test_what_was_tokenized_once_needs_no_network(hub, keys):
    online = ids(read(english(), **BODY, **keys))
    hub.is_reachable = False
    assert ids(read(english(), **BODY, **keys)) == online
    with pytest.raises(UserError, match="no network"):
        read(english(revision="v1"), **BODY, **keys)


@pytest.mark.parametrize(
    ("split", "held_out", "overlap"),
    [
        (None, "test", False),
        (None, "train[:5]", True),
        ("train+test", "test", True),
        ("train[:90%]", "train[90%:]", False),
        ("train[:-5]", "train[-5:]", False),
        ("train[:90%]", "train[-6:]", True),
    ],
)
def test_held_out_rows_are_not_trained_on(hub, split, held_out, overlap):
    if overlap:
        with pytest.raises(UserError, match="would train on held-out rows"):
            read(english(split=split), eval_dataset=english(split=held_out), **BODY)
    else:
        trained = texts(read(english(split=split), eval_dataset=english(split=held_out), **BODY))
        assert set(trained).isdisjoint(texts(read(english(split=held_out), **BODY)))
        hub.is_reachable = False
        assert texts(read(english(split=split), eval_dataset=english(split=held_out), **BODY)) == trained
