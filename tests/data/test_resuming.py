"""What a checkpoint records of its data, and how those of the first release resume."""

import json

import pytest

from longctx.cli import main
from longctx.training.checkpoint import format as checkpoint_format
from longctx.training.checkpoint.compatibility import is_same_run
from tests.data.fake_hub import SECOND
from tests.data.loading import lines
from tests.data.published import answer, tokenizer_for, user
from tests.tokenizer import byte_tokenizer
from tests.training.runs import flags, read_metrics, save_model, write_rows

TEMPLATE = (
    "{% for m in messages %}<|who|>{{ m.role }}:{{ m.content }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|who|>assistant:{% endif %}"
)
TURNS = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, "abcd", strict=True)]
PACKED = {"input_ids": [5, 6, 7, 8], "labels": [-100, 6, 7, 8], "position_ids": [0, 1, 0, 1]}


@pytest.mark.parametrize(
    ("rows", "digest"),
    [
        ([{"text": "word " * 30000}, {"text": " "}, {"text": "é"}], "0111a410776c9913"),
        ([{"prompt": "a", "completion": "b"}], "8be1ba79f7171a8c"),
        ([{"instruction": "a", "input": "b", "output": "c"}], "7427a7cab19f6d58"),
        ([{"messages": TURNS}, {"messages": TURNS[:1]}], "e050059d5ef30e5b"),
        ([PACKED, {"input_ids": [5, 6]}], "3f98b7fe88c46c3f"),
    ],
    ids=["text", "prompt", "alpaca", "chat", "input_ids"],
)
def test_the_same_tokens_have_the_digest_that_the_first_release_gave(load, rows, digest):
    assert load({"a.jsonl": lines(*rows)}, 64, tokenizer=byte_tokenizer(TEMPLATE)).digest().startswith(digest)


def test_an_old_run_resumes_without_its_earlier_reasoning(tmp_path):
    tokenizer, model = tokenizer_for("qwen3"), tmp_path / "m"
    save_model(model, tokenizer=False, vocab_size=len(tokenizer), max_position_embeddings=512)
    tokenizer.save_pretrained(model)
    chats = [[m for n in range(turns) for m in (user(n), answer(n, reasoning_content=f"R{n}"))] for turns in (3, 1, 2)]
    keys = {"model_name_or_path": model, "dataset": write_rows(tmp_path / "a.jsonl", [{"messages": m} for m in chats])}
    keys |= {"output_dir": tmp_path / "run", "max_length": 400, "packing": False, "max_runtime": 1e-3}
    assert main(["train", *flags(**keys, reasoning_turns="last")]) == 0
    digest = "f0cf46076646c039a4bd3c739e88ceaca93ffccb2335db7dec58417c6f669897"  # as 0.1.0 gave it
    as_the_first_release_wrote(tmp_path / "run/checkpoint-1", data=digest)
    assert main(["train", *flags(**keys)]) == main(["train", *flags(**keys)]) == 0
    assert len(read_metrics(tmp_path / "run")) == 3


@pytest.fixture
def run(tmp_path):
    keys = {"model_name_or_path": save_model(tmp_path / "m"), "output_dir": tmp_path / "run", "max_steps": 3}
    return lambda **more: main(["train", *flags(**keys, max_length=32, max_runtime=1e-3, **more)])


def as_the_first_release_wrote(folder, **changes):
    manifest = checkpoint_format.read_manifest(folder)
    now = manifest["identity"]
    newer = ("data_version", "hub_revisions", "add_tokens", "add_special_tokens", "reasoning_turns")
    then = {name: value for name, value in now.items() if name not in newer} | changes
    checkpoint_format.write_manifest(folder, manifest | {"identity": then})
    assert is_same_run(then, now | {"reasoning_turns": "last"})


def test_an_old_checkpoint_needs_the_flag_only_if_its_tokens_have_changed(run, tmp_path, capsys):
    data = write_rows(tmp_path / "a.jsonl", [{"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}])
    assert run(dataset=data) == 0
    as_the_first_release_wrote(tmp_path / "run/checkpoint-1")
    assert run(dataset=data) == 0
    as_the_first_release_wrote(tmp_path / "run/checkpoint-2", data="of all three tokens")
    assert run(dataset=data) == 1
    assert "set allow_recipe_change" in capsys.readouterr().err
    assert run(dataset=data, allow_recipe_change=True) == 0
    assert len(read_metrics(tmp_path / "run")) == 3


def test_the_flag_lets_no_other_change_of_the_data_through(run, tmp_path, capsys):
    assert run(dataset=write_rows(tmp_path / "a.jsonl", [{"text": "a"}])) == 0
    assert run(dataset=write_rows(tmp_path / "a.jsonl", [{"text": "b"}]), allow_recipe_change=True) == 1
    assert "other tokens" in capsys.readouterr().err


def test_a_run_stays_at_its_commit_of_the_hub_and_goes_on_offline(run, hub, tmp_path):
    keys = {
        "dataset": json.dumps({"path": "a/b", "subset": "en"}),
        "eval_dataset": json.dumps({"path": "a/b", "subset": "de", "split": "test[:2]"}),
        "columns": "{text: body}",
        "eval_tasks": "loss",
    }
    assert run(**keys) == 0
    hub.branches["main"] = SECOND
    assert run(**keys) == 0
    hub.is_reachable = False
    assert run(**keys) == 0
    assert len(read_metrics(tmp_path / "run")) == 3
