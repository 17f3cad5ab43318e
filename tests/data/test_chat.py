"""Chat trains on the assistant's turns and their end-of-turn token, whatever the template."""

import io
import json
import os
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from longctx.errors import UserError
from tests.data.loading import documents, ids, lines, read, targets, texts
from tests.data.published import source, trained
from tests.tokenizer import character_tokenizer
from tests.training.runs import save_model, train, write_rows

SIMPLE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
SIMPLE += "{% if add_generation_prompt %}[assistant]{% endif %}"
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"properties": {}}}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"term": 77}}}


def turns(*contents):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(contents)]


def with_template(template):
    tokenizer = character_tokenizer()
    tokenizer.chat_template = template
    special = set(re.findall(r"<\|\w+\|>|<\w+_of_\w+>", template))
    tokenizer.add_tokens(sorted(special), special_tokens=True)
    tokenizer.add_tokens(["|", "}"])
    return tokenizer


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns("a", "b", "c", "d")},
        {"messages": turns([{"type": "text", "text": "a"}], " b\n", "c", [{"type": "text", "text": "d"}])},
        {"messages": json.dumps(turns("a", "b", "c", "d"))},
        {"conversations": [{"from": w, "value": v} for w, v in zip(("human", "gpt") * 2, "abcd", strict=True)]},
        {"messages": turns({"type": "text", "text": "a"}, "b", "c", "d"), "system": float("nan")},
        {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]},
    ],
)
def test_each_spelling_with_eos_as_the_pad_token(load, row):
    tokenizer = with_template(SIMPLE)
    tokenizer.pad_token = tokenizer.eos_token
    mix = load({"a.jsonl": lines(row)}, 99, tokenizer=tokenizer)
    assert texts(mix) == ["<s>[user]a</s>\n[assistant]b</s>\n[user]c</s>\n[assistant]d</s>\n"]
    assert targets(mix) == ["b</s>d</s>"]


def test_turns_of_weight_zero_and_of_a_prompt_are_not_trained(load):
    *prompt, completion = turns("a", "b", "c", "d")
    files = {
        "a.jsonl": lines({"prompt": json.dumps(prompt), "completion": json.dumps([completion])}),
        "b.jsonl": lines({"messages": [*prompt, completion | {"weight": 0}]}, {"messages": turns("a")}),
    }
    mix = load(files, 99, tokenizer=with_template(SIMPLE))
    assert (targets(mix), mix.lengths[2]) == (["d</s>", "b</s>"], 0)


@pytest.mark.parametrize("family", ["llama3_1", "qwen2_5", "qwen3", "gemma3", "phi3", "smollm2"])
def test_against_trls_templates_with_generation_markers(load, family):
    """Conversations that quote the template's own words, end in white space, and repeat themselves."""
    tokenizer = with_template(source(f"{family}_training"))
    rng, words = np.random.default_rng(0), ["assistant", "user", "model", "\n", " ", "yes"]
    rows = [
        {"messages": turns(*("a" + "".join(rng.choice(words, 3)) for _ in range(2 * count)))}
        for count in rng.integers(1, 4, 20)
    ]
    mix = load({"a.jsonl": lines(*rows)}, 999, tokenizer=tokenizer)
    after_a_turn = tokenizer.convert_tokens_to_ids(["\n", "</s>"])  # which TRL also trains on
    for row, (tokens, labels, _) in zip(rows, documents(mix), strict=True):
        want = tokenizer.apply_chat_template(row["messages"], return_assistant_tokens_mask=True)
        assert tokens.tolist() == want.input_ids
        differ = (labels != -100) != np.array(want.assistant_masks, bool)
        assert np.isin(tokens[differ], after_a_turn).all()
        assert (labels[differ] == -100).all()


def test_a_template_that_rewrites_earlier_turns():
    tokenizer = with_template(source("qwen3"))
    messages = turns("a", "<think>\nlong thoughts\n</think>\n\nb", "c", "<think>\nmore\n</think>\n\nd")
    assert trained(tokenizer, messages) == ["b<|im_end|>", "<think>\nmore\n</think>\n\nd<|im_end|>"]


@pytest.mark.parametrize("family", ["llama3_1", "qwen2_5", "qwen3", "qwen3_coder", "gptoss", "glm4moe"])
def test_tool_calls_are_trained_and_their_results_are_not(family):
    tokenizer = with_template(source(family))
    calling = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    messages = [*turns("QUESTION"), calling, {"role": "tool", "content": "RESULT"}, turns("", "ANSWER")[1]]
    call, answer = trained(tokenizer, messages, tools=TOOLS)
    assert re.search(r"add.*term.*77.*<\|\w+\|>$", call, re.DOTALL)
    assert re.search(r"ANSWER(<\|\w+\|>|</s>)$", answer)
    assert not re.search("QUESTION|RESULT|Adds", call + answer)


def test_tools_read_alike_from_openais_json_sharegpt_and_parquet(load):
    def row(call):
        return {"messages": [*turns("a"), {"role": "assistant", "tool_calls": [call]}], "tools": json.dumps(TOOLS)}

    openai = CALL | {"function": {"name": "add", "arguments": '{"term": 77}'}}
    other = CALL | {"function": {"name": "add", "arguments": {"another": "argument"}}}
    sharegpt = [{"from": "human", "value": "a"}, {"from": "function_call", "value": json.dumps(CALL["function"])}]
    pq.write_table(pa.Table.from_pylist([row(CALL), row(other)]), parquet := io.BytesIO())
    files = {
        "a.jsonl": lines(
            row(CALL),
            row(openai),
            row({"name": "add", "parameters": {"term": 77}}),
        ),
        "a2.jsonl": lines({"conversations": sharegpt, "tools": TOOLS}),
    }
    tokenizer = with_template(source("qwen2_5"))
    first, *others, _ = ids(load(files | {"b.parquet": parquet.getvalue()}, 999, tokenizer=tokenizer))
    assert others == [first] * 4


@pytest.mark.parametrize(
    "dated",
    [
        "{{ strftime_now('%b %Y') }}",
        '{{ strftime_now( "%b" ) + " " + strftime_now("%Y") }}',
        "{% set today = strftime_now('%b %Y') if strftime_now is defined else 'Jul 2024' %}{{ today }}",
    ],
)
def test_a_template_that_prints_the_date_gets_the_files(tmp_path, dated):
    file = write_rows(tmp_path / "a.jsonl", [{"messages": turns("a", "b")}])
    os.utime(file, (1e9, 1e9))
    assert texts(read(str(file), 99, tokenizer=with_template(dated + SIMPLE)))[0].startswith("Sep 2001")


def test_a_template_with_no_end_of_turn_gets_eos():
    tokenizer = with_template("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    assert trained(tokenizer, turns("assistant: no", "b", "c", "d")) == [" b", " d</s>"]


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (SIMPLE, {"tools": TOOLS}, "leaves out the definitions of tools"),
        (SIMPLE, {"messages": [*turns("a"), {"role": "assistant", "tool_calls": [CALL]}]}, "leaves out tool calls"),
        (
            SIMPLE.replace("in messages", "in messages if m.role != 'system'"),
            {"system": "s"},
            "leaves out system messages",
        ),
        (SIMPLE, {"messages": [{"role": "asistant", "content": "a"}]}, "the role 'asistant'"),
        (SIMPLE.replace("| trim", "~ m.content | length"), {}, "changes the text"),
        ("{{ raise_exception('no such role') }}", {}, "no such role"),
    ],
)
def test_what_a_template_would_lose_is_refused(load, template, row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        load({"a.jsonl": lines({"messages": turns("a", "b")} | row)}, 99, tokenizer=with_template(template))


@pytest.mark.hub
def test_a_real_tokenizer(load):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = turns("Hé?", " 漢字 😀", "More", "  indented\n")
    ((tokens, labels, _),) = documents(load({"a.jsonl": lines({"messages": messages})}, 99, tokenizer=tokenizer))
    assert tokens.tolist() == tokenizer.apply_chat_template(messages).input_ids
    # The line break before "  indented" is one token with its first space.
    assert tokenizer.decode(labels[labels != -100]) == " 漢字 😀<|im_end|>\n  indented\n<|im_end|>"


def test_final_carries_the_template_and_stops_at_its_end_of_turn(tmp_path):
    template = SIMPLE.replace("eos_token", "pad_token")
    (tmp_path / "own.jinja").write_bytes(template.replace("\n", "\r\n").encode("utf-8-sig"))
    data = write_rows(tmp_path / "d.jsonl", [{"messages": turns("a", "b")}])
    (step,) = train(
        tmp_path / "run",
        model_name_or_path=save_model(tmp_path / "m"),
        dataset=data,
        chat_template=tmp_path / "own.jinja",
    )
    assert step["target_tokens"] == 2
    assert AutoTokenizer.from_pretrained(tmp_path / "run/final").chat_template == template
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/final").generation_config.eos_token_id == [2, 0]
