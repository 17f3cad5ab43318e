"""The keys about data, through whole runs."""

import json

import datasets
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import longctx
from longctx.cli import main
from tests.data.published import answer, tokenizer_for, user
from tests.hf.models import assert_same_gradients, tiny_model
from tests.parallel.ranks import on_ranks
from tests.training import resuming
from tests.training.runs import (
    ONE_SGD_STEP,
    one_large_batch,
    read_metrics,
    run_commands,
    save_model,
    train,
    weights_moved,
    write_rows,
)

TEXTS = [{"text": f"this is row {number}" + "!" * number} for number in range(12)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_turn_has_the_gradient_of_a_row_for_each_turn(tmp_path, ranks):
    tokenizer, model = tokenizer_for("qwen3"), tmp_path / "model"
    (stock := tiny_model("qwen3", vocab_size=len(tokenizer), max_position_embeddings=1024)).save_pretrained(model)
    tokenizer.save_pretrained(model)
    chats = [[m for n in range(turns) for m in (user(n), answer(n, reasoning_content=f"R{n}"))] for turns in (3, 1, 2)]
    rows = []
    for messages, number in [(chat, number) for chat in chats for number in range(1, len(chat), 2)]:
        prompt = tokenizer.apply_chat_template(messages[:number], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(messages[: number + 1])["input_ids"][:-1]
        rows.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]})

    keys = {"model_name_or_path": model, "dataset": write_rows(tmp_path / "d.jsonl", [{"messages": m} for m in chats])}
    keys |= ONE_SGD_STEP | {"max_length": 512, "output_dir": tmp_path / "run", "sequence_parallel_size": ranks}
    keys |= {"eval_dataset": keys["dataset"], "eval_tasks": "loss"}
    commands = [("train", keys | {"packing": ranks == 1, "per_device_train_batch_size": 3}, None)]
    on_ranks(ranks, run_commands, commands) if ranks > 1 else run_commands(commands)
    loss, targets, gradients = one_large_batch(stock, rows)
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "run/final")
    assert_same_gradients({name: -moved for name, moved in weights_moved(stock, trained).items()}, gradients, 1e-4)
    (step,) = read_metrics(tmp_path / "run")
    assert (step["loss"], step["target_tokens"]) == (pytest.approx(loss, rel=1e-5), targets)
    assert step["tokens"] < sum(len(row["input_ids"]) for row in rows)
    assert step["eval_loss"] == pytest.approx(one_large_batch(trained, rows)[0], rel=1e-5)


def test_the_held_out_share_is_the_same_on_resuming_and_in_eval(tmp_path):
    keys = {"model_name_or_path": save_model(tmp_path / "model"), "dataset": write_rows(tmp_path / "d.jsonl", TEXTS)}
    keys |= {"max_length": 32, "max_steps": 4, "eval_steps": 1, "eval_tasks": "loss", "output_dir": tmp_path / "run"}
    assert resuming.run(keys, signal_in_step=2, test_split_size=0.25) == resuming.run(keys, test_split_size=0.25) == 0
    split = datasets.Dataset.from_list(TEXTS).train_test_split(0.25, seed=42)
    by_hand = {
        key: write_rows(tmp_path / f"{key}.jsonl", sorted(split[name], key=TEXTS.index))
        for key, name in (("dataset", "train"), ("eval_dataset", "test"))
    }
    resuming.assert_same_run(tmp_path / "run", want := resuming.unbroken(keys, **by_hand))
    losses = [[step["eval_loss"] for step in read_metrics(run)] for run in (tmp_path / "run", want)]
    assert losses[0] == losses[1]
    assert main(["eval", str(tmp_path / "run/resolved_recipe.yaml")]) == 0
    assert json.loads((tmp_path / "run/eval/final/results.json").read_text())["loss"] == pytest.approx(losses[0][-1])


def test_a_run_on_datasets_resumes_from_equal_ones_only(tmp_path):
    def run(name, rows, **keys):
        training, held_out = (datasets.Dataset.from_list(part) for part in (rows[:9], rows[9:]))
        keys |= {"max_length": 32, "max_steps": 3, "eval_tasks": ["loss"], "output_dir": str(tmp_path / name)}
        return longctx.train(model_name_or_path=str(model), dataset=training, eval_dataset=held_out, **keys)

    model = save_model(tmp_path / "model")
    assert not run("run", TEXTS, max_runtime=1e-3).finished
    with pytest.raises(Exception, match="other tokens"):
        run("run", TEXTS[::-1])
    assert run("run", TEXTS).metrics[-1]["eval_loss"] == run("unbroken", TEXTS).metrics[-1]["eval_loss"]
    resuming.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_eos_token_ends_each_text(tmp_path):
    keys = {
        "model_name_or_path": save_model(tmp_path / "model"),
        "dataset": write_rows(tmp_path / "d.jsonl", TEXTS[:1]),
    }
    (step,) = train(tmp_path / "run", **keys, **ONE_SGD_STEP, eos_token="<pad>")
    ids = AutoTokenizer.from_pretrained(tmp_path / "model")(TEXTS[0]["text"] + "<pad>").input_ids
    assert step["loss"] == pytest.approx(
        one_large_batch(tiny_model(), [{"input_ids": ids, "labels": ids}])[0], rel=1e-5
    )
