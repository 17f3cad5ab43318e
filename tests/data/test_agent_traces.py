"""Tool calls, reasoning, and what a template leaves out."""

import json
import re

import numpy as np
import pytest

from longctx.data.chat import ChatFormat
from longctx.data.report import summary
from longctx.errors import UserError
from tests.data.loading import ids, lines, targets, texts
from tests.data.published import TOOLS, answer, calling, render, result, tokenizer_for, trained, user
from tests.tokenizer import byte_tokenizer

TURNS = (
    "{% for t in tools or [] %}TOOL{% endfor %}{% for m in messages %}<|who|>{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }} ARGUMENTS{% endfor %}<|over|>{% endfor %}"
    "{% if add_generation_prompt %}<|who|>assistant:{% endif %}"
)
GEMMA_CALL = '<|tool_call>call:fetch{q:<|"|>OWN_argument1<|"|>}<tool_call|><|tool_response>'
EOS = "<｜end▁of▁sentence｜>"  # noqa: RUF001


def own_template(tool="{{ t | tojson }}", arguments="{{ c.function.arguments | tojson }}"):
    return byte_tokenizer(TURNS.replace("TOOL", tool).replace("ARGUMENTS", arguments))


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
@pytest.mark.parametrize("response", [None, "GIVEN", {"count": 3}, {"hits": ["GIVEN"]}])
def test_gemma_4_trains_the_call_the_handover_and_the_text_but_not_the_result(name, response):
    if response is None:
        messages = [calling(1, content="Found."), result(1)]
    else:
        messages = [calling(1, content="Found.", tool_responses=[{"name": "fetch", "response": response}])]
    assert trained(name, [user(1), *messages], tools=TOOLS) == [GEMMA_CALL, "Found.<turn|>"]


def test_results_inside_a_message_become_messages_for_other_templates():
    inside = [
        user(1),
        calling(1, content="OWN_answer1", tool_responses=[{"name": "fetch", "response": "GIVEN_result1"}]),
    ]
    chat = ChatFormat(tokenizer_for("qwen2_5"))
    assert render(chat, {"messages": inside}) == render(chat, {"messages": [user(1), calling(1), result(1), answer(1)]})


def test_results_in_the_assistants_own_text_are_no_targets():
    text = "<tool_call>f</tool_call>\n<tool_response>GIVEN</tool_response>\nDone."
    assert trained("qwen2_5", [user(1), answer(1, content=text)]) == ["<tool_call>f</tool_call>", "\nDone.<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("gemma4", ["<turn|>", "<|tool_response>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("cohere2", ["<|END_OF_TURN_TOKEN|>"]),
        ("qwen3", ["<|im_end|>"]),
    ],
)
def test_the_tokens_at_which_generation_must_stop(name, stops):
    tokenizer = tokenizer_for(name)
    assert tokenizer.convert_ids_to_tokens(ChatFormat(tokenizer).stop_tokens) == stops


def test_the_generation_config_names_a_handover_that_only_comes_with_a_result():
    template = TURNS.replace("TOOL", "").replace("ARGUMENTS", "{{ c.function.arguments.q }}<|/call|>")
    template = template.replace(
        "<|who|>{{ m.role }}:", "{{ '<|wait|>' if m.role == 'tool' else '<|who|>' + m.role + ':' }}"
    )
    tokenizer = byte_tokenizer(template.replace("<|over|>", "{% if not m.tool_calls %}<|over|>{% endif %}"))
    chat = ChatFormat(tokenizer, tokenizer.convert_tokens_to_ids(["<|over|>", "<|wait|>"]))
    text, (call, _), _ = render(chat, {"messages": [user(1), calling(1), result(1), answer(1)]})
    assert text[slice(*call)] == "fetch OWN_argument1<|/call|><|wait|>"


@pytest.mark.parametrize(
    ("name", "prompt_ends", "written"),
    [
        ("deepseek_r1_distill", "<think>\n", f"R\n</think>\n\nA{EOS}"),
        ("deepseek_r1_distill_v2", ">", f"<think>\nR\n</think>\n\nA{EOS}"),
        ("deepseekv3_v5", "><think>", f"R</think>A{EOS}"),
        ("gemma4", "model\n", "<|channel>thought\nR\n<channel|>A<turn|>"),
        ("gemma4_v7", "model\n", "<|channel>thought\nR\n<channel|>A<turn|>"),
        ("laguna_v3", "<think>", "R</think>A</assistant>"),
    ],
)
@pytest.mark.parametrize("spelling", ["reasoning_content", "thinking", "reasoning", "part", "inline"])
def test_the_last_turn_is_the_generation_prompt_and_then_what_the_model_writes(name, prompt_ends, written, spelling):
    last = answer(2, content="A", **{spelling: "R"})
    if spelling == "part":
        last = answer(2, content=[{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}])
    elif spelling == "inline":
        opening = prompt_ends[prompt_ends.find("<") :] if "<think>" in prompt_ends else ""
        last = answer(2, content=opening + written[: written.index("A") + 1])
    tokenizer, earlier = tokenizer_for(name), [user(1), answer(1), user(2)]
    text, spans, left_out = render(ChatFormat(tokenizer), {"messages": [*earlier, last]})
    prompt = tokenizer.apply_chat_template(
        earlier, add_generation_prompt=True, tokenize=False, enable_thinking=True, thinking=True
    )
    assert prompt.endswith(prompt_ends)
    assert (text.rstrip(), left_out) == (prompt + written, {})
    assert "".join(text[start:end] for start, end in spans[1:]) == written


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill_v2"])
def test_a_last_answer_may_speak_of_the_closing_tag(name):
    content = "<think>\nR\n</think>\n\nEnd it with </think>, always."
    assert "".join(trained(name, [user(1), answer(1, content=content)])).startswith(content)


def test_inline_reasoning_is_not_put_behind_the_templates_empty_one():
    inline = trained("qwen3_8", [user(1), answer(1, content="<think>\nR\n</think>\n\nA")])
    assert inline == trained("qwen3_8", [user(1), answer(1, content="A", reasoning_content="R")])


def test_earlier_reasoning_that_is_not_trained_is_counted_and_stops_nothing(load):
    row = {"messages": [user(1), answer(1, reasoning_content="R"), user(2), answer(2)]}
    mix = load({"a.jsonl": lines(row, row)}, 999, tokenizer=tokenizer_for("qwen3"), reasoning_turns="last")
    assert "leaves out the reasoning of earlier turns: 2 of 2, first in" in summary(mix, 999)


@pytest.mark.parametrize(
    ("name", "messages", "part"),
    [
        ("qwen2_5", [user(1), answer(1, reasoning_content="R")], "reasoning"),
        ("llama3_1", [user(1), calling(1, content="Let me look."), result(1), answer(1)], "text_beside_calls"),
        ("gptoss", [user(1), calling(1, content="Wait.", thinking="R")], "text_beside_calls"),
        ("gptoss", [user(1), calling(1, 2), result(1), result(2), answer(1)], "parallel_calls"),
        ("phi3", [user(1), answer(1), result(1), answer(2)], "tool_results"),
    ],
)
def test_a_part_that_no_row_keeps_stops_the_run_unless_allowed(load, name, messages, part):
    files = {"a.jsonl": lines({"messages": [user(1), answer(1)]}, {"messages": messages})}
    with pytest.raises(UserError, match=f"line 2: the chat template leaves out .* allow_left_out: {part}"):
        load(files, 9999, tokenizer=tokenizer_for(name))
    mix = load(files, 9999, tokenizer=tokenizer_for(name), allow_left_out=[part])
    assert "1 of 1, first in" in summary(mix, 9999)


def test_a_part_that_some_rows_keep_is_counted(load):
    messages = [user(1), calling(1, content="Let me look."), result(1), answer(1)]
    files, tokenizer = {"a.jsonl": lines({"messages": messages[:2]}, {"messages": messages})}, tokenizer_for("gptoss")
    mix = load(files, 9999, tokenizer=tokenizer, reasoning_turns="last")
    assert "leaves out text beside tool calls: 1 of 2" in summary(mix, 9999)
    assert "leaves out" not in summary(load(files, 9999, tokenizer=tokenizer), 9999)  # its own branch keeps it


def test_text_that_a_template_cuts_from_any_message_is_counted():
    chat = ChatFormat(byte_tokenizer(TURNS.replace("m.content", "m.content.split('CUT')[-1].replace('  ', ' ')")))
    messages = [user(1) | {"content": "a CUT b"}, answer(1, content="c CUT d"), user(2), answer(2, content="e  f")]
    assert render(chat, {"messages": messages})[2] == {"user": 1, "answers": 1}


def test_every_apis_spelling_of_a_trace_gives_the_same_tokens(load):
    function, arguments = TOOLS[1]["function"], {"q": "OWN_argument1"}
    call, hit = {"name": "fetch", "arguments": json.dumps(arguments)}, "GIVEN_result1"
    used = [{"type": "tool_use", "id": "x", "name": "fetch", "input": arguments}]
    anthropics_tool = {"input_schema" if key == "parameters" else key: value for key, value in function.items()}
    traces = [
        ([calling(1), result(1)], {"tools": [TOOLS[1]]}),
        (
            [{"role": "assistant", "function_call": call}, {"role": "function", "content": hit}],
            {"functions": [function]},
        ),
        (
            [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": hit}],
            {"tools": json.dumps([function])},
        ),
        (
            [
                {"role": "assistant", "content": used},
                {"role": "user", "content": [{"type": "tool_result", "content": hit}]},
            ],
            {"tools": [anthropics_tool]},
        ),
        (
            [{"type": "function_call", "call_id": "x", **call}, {"type": "function_call_output", "output": hit}],
            {"tools": [{"type": "function", **function}]},
        ),
        ([calling(1), result(1) | {"content": [{"type": "text", "value": hit}]}], {"tools": [json.dumps(TOOLS[1])]}),
    ]
    rows = ({"messages": [user(1), *middle, answer(1)], **tools} for middle, tools in traces)
    first, *others = ids(load({"a.jsonl": lines(*rows)}, 9999, tokenizer=tokenizer_for("qwen2_5")))
    assert others == [first] * 5


@pytest.mark.parametrize(
    "content",
    [[{"id": 1, "text": "one"}, {"id": 2, "text": "two"}], ["a", "b"], [1, 2], [], {"type": "text", "n": 1}, True],
)
def test_a_structured_result_is_written_as_json(load, content):
    row = {"messages": [user(1), result(1) | {"content": content}, answer(1)]}
    mix = load({"a.jsonl": lines(row)}, 999, tokenizer=(tokenizer := own_template()))
    assert f"tool:{json.dumps(content)}<|over|>" in texts(mix, tokenizer)[0]


@pytest.mark.parametrize("printed", ["{{ '' + c.function.arguments }}", "{{ c.function.arguments }}"])
@pytest.mark.parametrize(("given", "written"), [('{"q":1}', '{"q":1}'), ({"q": True}, '{"q": true}')])
def test_arguments_are_text_for_a_template_that_wants_that(printed, given, written):
    message = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": given}]}
    assert trained(own_template(arguments=printed), [user(1), message]) == [f"f {written}<|over|>"]


@pytest.mark.parametrize("printed", ["{{ t.function.name }}", "{{ t.name }}"])
@pytest.mark.parametrize("tool", [TOOLS[0], TOOLS[0]["function"]])
def test_tools_have_the_wrapper_that_the_template_wants(printed, tool):
    text, _, _ = render(ChatFormat(own_template(tool=printed)), {"messages": [user(1), answer(1)], "tools": [tool]})
    assert text.startswith("lookup<|who|>")


def test_a_user_message_that_holds_results_keeps_qwens_meaning(load):
    wrapped = user(2) | {"content": "<tool_response>\nGIVEN_result1\n</tool_response>"}
    rows = (
        {"messages": [user(1), calling(1, reasoning_content="R"), given, answer(1)]} for given in (result(1), wrapped)
    )
    mix = load({"a.jsonl": lines(*rows)}, 999, tokenizer=(tokenizer := tokenizer_for("qwen3")))
    assert ids(mix)[0] == ids(mix)[1]
    assert targets(mix, tokenizer)[0] == targets(mix, tokenizer)[1]


@pytest.mark.parametrize("name", ["qwen3", "gemma4_v10"])
def test_a_longer_conversation_takes_no_more_renderings(name, monkeypatch):
    def messages_rendered(calls):
        chat, sizes = ChatFormat(tokenizer := tokenizer_for(name)), []
        apply = tokenizer.apply_chat_template
        monkeypatch.setattr(
            tokenizer, "apply_chat_template", lambda m, **keys: sizes.append(len(m)) or apply(m, **keys)
        )
        chain = [message for number in range(calls) for message in (calling(number), result(number))]
        render(chat, {"messages": [user(1), *chain, answer(1)], "tools": TOOLS})
        return len(sizes)

    assert messages_rendered(40) == messages_rendered(4)


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
@pytest.mark.parametrize("after", [[user(2)], [user(2), answer(2, weight=0)]])
def test_messages_after_the_last_target_do_not_cost_it_its_reasoning(name, after):
    messages = [user(1), answer(1, reasoning_content="R")]
    assert trained(name, messages + after) == trained(name, messages)
    assert "R\n</think>" in trained(name, messages)[0]


def test_arguments_that_a_template_never_prints_stop_the_run(load):
    with pytest.raises(UserError, match="leaves out the arguments of tool calls"):
        load({"a.jsonl": lines({"messages": [user(1), calling(1)]})}, 999, tokenizer=own_template(arguments=""))


def test_an_open_last_turn_ends_as_the_earlier_ones_if_generation_stops_there():
    tokenizer = tokenizer_for("glm4moe")
    chat = ChatFormat(tokenizer, [tokenizer.convert_tokens_to_ids("<|user|>")])
    assert render(chat, {"messages": [user(1), answer(1)]})[0].endswith("OWN_answer1<|user|>")
    assert render(chat, {"messages": [user(1), calling(1)]})[0].endswith("</tool_call><|observation|>")


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "gemma4", "gemma4_v10", "gptoss", "glm4moe", "deepseekv3_v5"]
)
def test_random_traces_of_awkward_text(name):
    """Whatever the messages spell, the model's own words train unless they are marked, and no others do."""
    rng, chat = np.random.default_rng(0), ChatFormat(tokenizer := tokenizer_for(name))
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    noise = [" ", "\n", "assistant", "model\n", '"', "\\", "é", "{{ x }}", *(t for t in special if "channel" not in t)]

    def worded(message, word):
        return message | {
            "content": "".join([*rng.choice(noise, 2), f" {word}_{len(messages)} ", *rng.choice(noise, 2)])
        }

    for _ in range(25):
        messages = []
        for _ in range(rng.integers(1, 4)):
            messages.append(worded(user(0), "GIVEN"))
            for number in range(rng.integers(3)):
                call = calling(number, **{"reasoning_content": "OWN_reasoning"} if rng.random() < 0.5 else {})
                messages.append(worded(call, "OWN") if rng.random() < 0.5 else call)
                messages.append(
                    worded(result(number), "GIVEN") if rng.random() < 0.8 else result(number) | {"content": ""}
                )
            messages.append(worded(answer(0), "OWN") if rng.random() < 0.7 else worded(answer(0, weight=0), "GIVEN"))
        text, spans, _ = render(chat, {"messages": messages, "tools": TOOLS})
        learned = "".join(text[start:end] for start, end in spans)
        assert re.findall(r"(?:OWN|GIVEN)_\w+", learned) == re.findall(r"OWN_\w+", text)
        assert not re.search(
            r"response:|to=assistant|<tool_response>", re.sub("|".join(map(re.escape, special)), "", learned)
        )


def test_a_header_that_numbers_its_turn_is_no_target():
    template = "{% for m in messages %}<|who|>{{ m.role }} {{ loop.index }}:{{ m.content }}<|over|>{% endfor %}"
    template += "{% if add_generation_prompt %}<|who|>assistant {{ messages | length + 1 }}:{% endif %}"
    assert trained(byte_tokenizer(template), [user(1), answer(1, content="7")] * 6) == ["7<|over|>"] * 6
