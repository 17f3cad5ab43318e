"""`objective: dpo` moves the weights as TRL's DPOTrainer does, and resumes exactly."""

import json
import math
import shutil

import datasets
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

import longctx
from longctx.cli import main
from longctx.training.dpo import reference
from tests.hf.models import tiny_model
from tests.parallel.ranks import on_ranks
from tests.tokenizer import character_tokenizer
from tests.training import resuming
from tests.training.dpo.pairs import DPO, METRICS, assert_as_trl, random_pairs, trl_trains
from tests.training.runs import flags, read_metrics, run_commands, save_model, train, write_rows

ROWS, HELD_OUT = random_pairs(), random_pairs(3, seed=1)
MIXED_LOSS = {"beta": 0.3, "loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}


@pytest.fixture
def keys(tmp_path):
    return DPO | {
        "model_name_or_path": save_model(tmp_path / "model", "qwen3"),
        "dataset": write_rows(tmp_path / "pairs.jsonl", ROWS),
        "eval_dataset": write_rows(tmp_path / "others.jsonl", HELD_OUT),
        "eval_tasks": "loss",
    }


@pytest.fixture
def scored_steps(monkeypatch, tmp_path):
    """The steps that the reference scores, with an empty cache."""
    steps, score = [], reference.score_answers
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(reference, "score_answers", lambda engine, step: steps.append(step) or score(engine, step))
    return steps


def oracle(keys, tmp_path, **own):
    model = str(keys["model_name_or_path"])
    return trl_trains(model, model, ROWS, tmp_path, HELD_OUT, **own)


def as_flags(settings):
    return {name: json.dumps(value) for name, value in settings.items()}


@pytest.mark.parametrize(
    ("loss", "batching"),
    [
        ({}, {}),
        ({"loss_type": ["ipo"], "beta": 0.5}, {"packing": False}),
        ({}, {"packing": False, "share_prefixes": False, "per_device_train_batch_size": 2, "max_length": 128}),
        (MIXED_LOSS, {"packing": False, "per_device_train_batch_size": 2}),
    ],
    ids=["sigmoid", "ipo", "unshared", "with sft"],
)
def test_all_weights(tmp_path, keys, loss, batching):
    first, *_ = train(tmp_path / "run", **keys, **as_flags(loss), **batching)
    assert_as_trl(tmp_path / "run", keys["model_name_or_path"], oracle(keys, tmp_path, **loss))
    # BOS, two EOS and the repeated token; the prompt counts once.
    copies = 0 if batching.get("share_prefixes", True) else sum(len(row["prompt"]) for row in ROWS)
    assert first["tokens"] == sum(len("".join(row.values())) + 4 for row in ROWS) + copies
    assert (first["pairs"], first["rewards/margins"]) == (len(ROWS), pytest.approx(0, abs=1e-6))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {}),
        ("qwen3_moe", {"router_aux_loss_coef": 0.0}),
        pytest.param("gpt_oss", {"router_aux_loss_coef": 0.0}, marks=pytest.mark.slow),
        pytest.param("qwen3_next", {"router_aux_loss_coef": 0.0}, marks=pytest.mark.slow),
        pytest.param("gpt2", {}, marks=pytest.mark.slow),
    ],
)
def test_other_families(tmp_path, keys, family, changes):
    model = save_model(tmp_path / family, family, **changes)
    train(tmp_path / "run", **keys | {"model_name_or_path": model, "eval_dataset": "null"}, max_length=256)
    stock = {"model_init_kwargs": {"attn_implementation": "eager"}}
    assert_as_trl(tmp_path / "run", model, trl_trains(str(model), model, ROWS, tmp_path, **stock))


def test_a_routers_loss_is_added_and_counts_the_prompt_once(tmp_path, keys):
    settings = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    keys |= {"model_name_or_path": save_model(tmp_path / "moe", "qwen3_moe", **settings), "max_steps": 1}
    write_rows(keys["dataset"], [{"prompt_ids": [4, 5, 6], "chosen_ids": [7, 8], "rejected_ids": [9]}])
    (step,) = train(tmp_path / "run", **keys, loss_weights=0)
    stock = tiny_model("qwen3_moe", **settings)
    chosen, rejected = (stock(torch.tensor([ids])).router_logits for ids in ([4, 5, 6, 7, 8], [4, 5, 6, 9]))
    logits = tuple(torch.cat([trunk, branch[2:]]) for trunk, branch in zip(chosen, rejected, strict=True))
    (loss := 0.5 * load_balancing_loss_func(logits, 4, 2)).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in stock.parameters() if p.grad is not None])
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def test_the_models_dropout_is_off(tmp_path, keys):
    (step,) = train(
        tmp_path / "run",
        **keys | {"model_name_or_path": save_model(tmp_path / "noisy", attention_dropout=0.5), "max_steps": 1},
    )
    assert step["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_a_model_whose_rope_follows_the_length_gets_each_answer_alone(tmp_path, keys, capsys):
    model = save_model(tmp_path / "dynamic", "dynamic")
    (step,) = train(
        tmp_path / "run", **keys | {"model_name_or_path": model, "max_steps": 1}, max_length=48, overlong="drop"
    )
    assert "prefixes cannot be shared" in capsys.readouterr().out
    tokenizer, kept = character_tokenizer(), [row for row in ROWS if len(row["prompt"] + "".join(row.values())) <= 44]
    for side in ("chosen", "rejected"):
        total = 0
        for row in kept:
            ids = torch.tensor([tokenizer(row["prompt"] + row[side] + "</s>").input_ids])
            labels = ids.masked_fill(torch.arange(ids.shape[1]) <= len(row["prompt"]), -100)
            total -= tiny_model("dynamic")(ids, labels=labels, num_items_in_batch=1).loss.item()
        assert step[f"logps/{side}"] == pytest.approx(total / len(kept), rel=1e-5)


@pytest.fixture
def adapter(tmp_path, keys):
    """An adapter that already changes its base."""
    lora = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(AutoModelForCausalLM.from_pretrained(keys["model_name_or_path"]), lora).save_pretrained(
        tmp_path / "a"
    )
    return tmp_path / "a"


def test_a_continued_adapter_is_its_own_reference(tmp_path, keys, adapter):
    def loaded():
        base = AutoModelForCausalLM.from_pretrained(keys["model_name_or_path"])
        return PeftModel.from_pretrained(base, adapter, is_trainable=True)

    keys |= {"learning_rate": 0.005}
    train(tmp_path / "run", **keys | {"model_name_or_path": adapter})
    loaded().merge_and_unload().save_pretrained(tmp_path / "start")
    trained, *logs = trl_trains(loaded(), keys["model_name_or_path"], ROWS, tmp_path, HELD_OUT, learning_rate=0.005)
    assert_as_trl(tmp_path / "run", tmp_path / "start", (trained.merge_and_unload(), *logs))


def test_a_new_adapter(tmp_path, keys):
    train(tmp_path / "untrained", **keys | {"learning_rate": 0, "max_steps": 1}, lora_r=2)
    train(tmp_path / "run", **keys, lora_r=2)
    base = AutoModelForCausalLM.from_pretrained(keys["model_name_or_path"])
    model = PeftModel.from_pretrained(base, tmp_path / "untrained/adapter", is_trainable=True)
    trained, *logs = trl_trains(model, keys["model_name_or_path"], ROWS, tmp_path, HELD_OUT)
    assert_as_trl(tmp_path / "run", keys["model_name_or_path"], (trained.merge_and_unload(), *logs))


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [("ddp", 1), ("fsdp", 2), ("zero2", 2), ("zero3", 1)]),
        pytest.param(4, [("ddp", 2), ("fsdp", 1), ("zero1", 4), ("zero3", 2)], marks=pytest.mark.slow),
    ],
)
def test_every_engine_and_sequence_parallelism(tmp_path, keys, ranks, layouts):
    """Five rows leave some rank without one."""
    shared = keys | as_flags(MIXED_LOSS) | {"packing": False}
    runs = [shared | {"engine": e, "sequence_parallel_size": size, "output_dir": tmp_path / e} for e, size in layouts]
    on_ranks(ranks, run_commands, [("train", run, None) for run in runs])
    want = oracle(keys, tmp_path, **MIXED_LOSS)
    for run in runs:
        assert_as_trl(run["output_dir"], keys["model_name_or_path"], want)


@pytest.fixture
def long_run(keys, tmp_path):
    """Two epochs of several steps, with AdamW."""
    keys |= {"optim": "adamw_torch", "learning_rate": 1e-3, "max_length": 64, "gradient_accumulation_steps": 1}
    return keys | {"packing": False, "max_steps": 7, "eval_steps": 3, "output_dir": tmp_path / "run"}


def assert_same_run(got, want):
    resuming.assert_same_run(got, want)
    for one, other in zip(read_metrics(got), read_metrics(want), strict=True):
        names = [name for name in other if name.removeprefix("eval_") in METRICS]
        assert [one[name] for name in names] == [other[name] for name in names]


@pytest.mark.parametrize("kind", ["all weights", "adapter"])
def test_resuming_is_exact_and_scores_nothing_again(long_run, adapter, scored_steps, tmp_path, kind):
    long_run |= {"model_name_or_path": adapter} if kind == "adapter" else {}
    assert resuming.run(long_run, signal_in_step=2) == 0
    assert len(scored_steps) == len(ROWS) + len(HELD_OUT)
    shutil.rmtree(tmp_path / "cache")
    assert resuming.run(long_run) == 0
    assert len(scored_steps) == len(ROWS) + len(HELD_OUT)
    assert_same_run(tmp_path / "run", resuming.unbroken(long_run))


@pytest.mark.parametrize("kind", ["all weights", "adapter"])
def test_a_run_that_is_extended_scores_its_new_pairs_with_the_starting_model(long_run, adapter, scored_steps, kind):
    long_run |= {"model_name_or_path": adapter} if kind == "adapter" else {}
    assert resuming.run(long_run, signal_in_step=1, max_steps=2) == 0
    assert len(scored_steps) == 2 + len(HELD_OUT)
    assert resuming.run(long_run) == 0
    assert_same_run(long_run["output_dir"], resuming.unbroken(long_run))


def test_new_pairs_are_not_scored_by_another_model(long_run, capsys):
    assert resuming.run(long_run, signal_in_step=1, max_steps=2) == 0
    save_model(long_run["model_name_or_path"], "qwen3", initializer_range=0.16)
    assert resuming.run(long_run) == 1
    assert "no longer the model that the run started from" in capsys.readouterr().err


def test_the_cached_reference_serves_only_the_same_model(long_run, scored_steps, tmp_path):
    def steps_scored(name, **changes):
        scored_steps.clear()
        assert resuming.run(long_run, output_dir=tmp_path / name, save_final=False, **changes) == 0
        return len(scored_steps)

    assert (steps_scored("first"), steps_scored("another beta", beta=0.5)) == (8, 1)
    (file,) = (tmp_path / "cache/longctx/reference").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert steps_scored("damaged") == 8
    save_model(long_run["model_name_or_path"], "qwen3", initializer_range=0.16)
    assert steps_scored("another model") == 8


def resume_on_ranks(keys):
    assert resuming.run(keys, signal_in_step=1, max_steps=2) == 0
    assert resuming.run(keys) == 0
    resuming.unbroken(keys)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_resuming_on_ranks(long_run, adapter, engine, tmp_path):
    on_ranks(2, resume_on_ranks, long_run | {"engine": engine, "model_name_or_path": adapter, "max_steps": 4})
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_eval_compares_any_model_with_the_one_that_the_run_started_from(tmp_path, keys):
    *_, last = train(run := tmp_path / "run", **keys, lora_r=2, beta=0.3, save_steps=3)
    recipe, checkpoint = str(run / "resolved_recipe.yaml"), run / "checkpoint-3"
    alone = flags(output_dir=run, max_length=64, eval_dataset=keys["eval_dataset"], eval_tasks="loss")
    commands = {
        "final": [recipe],
        "base": [recipe, *flags(model_name_or_path=run / "adapter")],
        "checkpoint-3": [*alone, *flags(resume_from_checkpoint=checkpoint)],
    }
    for name, arguments in commands.items():
        assert main(["eval", *arguments]) == 0
        results = json.loads((run / "eval" / name / "results.json").read_text())
        assert results["reference"] == str(keys["model_name_or_path"])
        for metric in (*METRICS, "rewards/accuracies"):
            assert results[metric] == pytest.approx(last[f"eval_{metric}"], rel=1e-4, abs=1e-5), (name, metric)


@pytest.mark.slow
def test_eval_on_sharded_ranks(tmp_path, keys):
    *_, last = train(tmp_path / "run", **keys)
    sharded = keys | {"output_dir": tmp_path / "run", "engine": "fsdp", "sequence_parallel_size": 2}
    on_ranks(2, run_commands, [("eval", sharded | {"model_name_or_path": tmp_path / "run/final"}, None)])
    results = json.loads((tmp_path / "run/eval/base/results.json").read_text())
    assert [results[name] for name in METRICS] == pytest.approx([last[f"eval_{name}"] for name in METRICS], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "own",
    [
        {"engine": "zero2"},
        {"engine": "zero3", "lora_r": 2},
        {"engine": "fsdp", "lora_r": 2},
        {"optim": "adamw_torch_8bit", "learning_rate": 1e-3},
        {"load_in_4bit": True, "lora_r": 2},
        {"random_init": True},
    ],
    ids=str,
)
def test_in_bfloat16_the_first_step_equals_its_reference_and_the_next_learn(tmp_path, keys, own):
    on_ranks(1, run_commands, [("train", keys | own | {"dtype": "bfloat16", "output_dir": tmp_path / "run"}, None)])
    first, *_, last = read_metrics(tmp_path / "run")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-3)
    assert last["loss"] < first["loss"] - 1e-3


def test_a_weighted_mix_that_repeats_a_pair_within_a_step(tmp_path, keys):
    files = [write_rows(tmp_path / f"{number}.jsonl", rows) for number, rows in enumerate((ROWS[:1], ROWS[1:]))]
    keys |= {"dataset": [{"path": files[0], "weight": 4}, files[1]], "packing": False, "max_length": 64}
    first, *_ = longctx.train(**keys, output_dir=tmp_path / "run").metrics
    assert (first["loss"], first["pairs"]) == (pytest.approx(math.log(2)), 5)


def test_the_data_command_shows_a_pair(keys, capsys):
    write_rows(keys["dataset"], [{"prompt": "ab", "chosen": "c", "rejected": "de"}])
    assert main(["data", *flags(**keys, max_length=64)]) == 0
    printed = capsys.readouterr().out
    assert "1 pairs, 9 tokens kept, 5 in answers" in printed
    assert "<s> a b[[c </s>]]\nThe rejected answer, after the first 2 tokens:\nb[[d e </s>]]" in printed
