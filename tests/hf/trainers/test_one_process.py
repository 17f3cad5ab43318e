"""In one process, TRL's trainers and `Trainer` train a patched model as they train a stock one, or refuse."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

pytest.importorskip("trl")

import trl

import longctx
from longctx.hf.patch import options_of
from tests.hf.models import tiny_model
from tests.hf.trainers.runs import (
    SETTINGS,
    Case,
    assert_same_run,
    build,
    finish,
    fresh_accelerate,
    run,
    run_stock,
    save_base,
)
from tests.probes import attention_forwards
from tests.tokenizer import character_tokenizer

SMALL = {"rows": 5, "evaluation_rows": 2}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(Case(""), tmp_path_factory.mktemp("base"))


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    with fresh_accelerate():
        yield


def as_reward_model(model):
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(model.name_or_path, num_labels=1)


def with_other_weights(base):
    teacher = AutoModelForCausalLM.from_pretrained(base)
    with torch.no_grad():
        teacher.lm_head.weight.mul_(-1)
    return teacher


@pytest.mark.parametrize("how", ["patch", "patch_trainer"])
@pytest.mark.parametrize("name", ["DPO", "KTO", "GRPO", "Reward", "Distillation"])
def test_trl_trains_a_patched_model_as_a_stock_one(tmp_path, base, name, how):
    def train(patch_model=lambda model: model, prepare=lambda trainer: trainer):
        settings, keywords = {}, {}
        if name == "Distillation":
            settings, keywords = {"max_completion_length": 5}, {"teacher_model": patch_model(with_other_weights(base))}
        convert = as_reward_model if name == "Reward" else lambda model: model
        # The first margins are 0 but for rounding, since only one of the model and its reference may be patched.
        case = Case(name, settings, keywords, unlike_logs=("accuracies",), **SMALL)
        return run(case, base, tmp_path, prepare, change_model=lambda model: patch_model(convert(model)))

    want = train()
    with attention_forwards() as forwards:
        got = train(patch_model=longctx.patch) if how == "patch" else train(prepare=longctx.patch_trainer)
    assert forwards
    assert_same_run(got, want)


@pytest.mark.hub
@pytest.mark.slow
def test_dpo_on_a_published_chat_model(tmp_path):
    def train(prepare):
        question = [{"role": "user", "content": "Name the capital of France, in one short sentence."}]
        answers = ([{"role": "assistant", "content": text}] for text in ("It is Paris.", "I think that it is Lyon."))
        rows = Dataset.from_list([dict(zip(("prompt", "chosen", "rejected"), (question, *answers), strict=True))])
        arguments = trl.DPOConfig(str(tmp_path), **SETTINGS | {"learning_rate": 1e-4})
        data = {"train_dataset": rows, "eval_dataset": rows, "peft_config": LoraConfig(target_modules="all-linear")}
        trainer = trl.DPOTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", args=arguments, **data)
        return finish(prepare(trainer), unlike_logs=("accuracies",))

    assert_same_run(train(longctx.patch_trainer), train(lambda trainer: trainer))


def left_padding(rows):
    tokenizer = character_tokenizer()
    tokenizer.padding_side = "left"
    return DataCollatorForSeq2Seq(tokenizer)([row | {"labels": row["input_ids"]} for row in rows])


def right_padding(rows):
    return DataCollatorForSeq2Seq(character_tokenizer())([row | {"labels": row["input_ids"]} for row in rows])


def labels_on_padding(rows):
    batch = right_padding(rows)
    return {**batch, "labels": batch["input_ids"]}


CROSSING = [
    Case("Trainer", packs=True),
    Case("Trainer", packs=True, lora=True),
    Case("Trainer", {"label_smoothing_factor": 0.1}, packs=True),
    Case("Trainer", keywords={"data_collator": left_padding}),
    Case("Trainer", keywords={"data_collator": labels_on_padding}),
    Case("SFT", packs=True),
    Case("SFT", packs=True, lora=True),
    Case("SFT", keywords={"data_collator": left_padding}),
]


@pytest.mark.parametrize("case", CROSSING, ids=str)
def test_labels_that_cross_documents_are_exact_under_patch_trainer(tmp_path, base, case):
    oracle = case if case.packs else Case(case.trainer, keywords={"data_collator": right_padding})
    assert_same_run(run(case, base, tmp_path, longctx.patch_trainer), run_stock(oracle, base, tmp_path))


@pytest.mark.parametrize("patched_first", [True, False])
@pytest.mark.parametrize("case", CROSSING, ids=str)
def test_labels_that_cross_documents_are_refused_with_only_the_model_patched(tmp_path, base, case, patched_first):
    trainer = build(case, base, tmp_path, change_model=longctx.patch if patched_first else lambda model: model)
    if not patched_first:
        longctx.patch(trainer.model)
    for action in (trainer.train, trainer.evaluate):
        with pytest.raises(ValueError, match="patch_trainer"):
            action()


def test_predict_returns_the_logits(tmp_path, base):
    stock, patched = (build(Case("Trainer"), base, tmp_path) for _ in range(2))
    want, got = (one.predict(one.eval_dataset) for one in (stock, longctx.patch_trainer(patched)))
    has_label = want.label_ids != -100
    assert (got.label_ids == want.label_ids).all()
    assert got.predictions[has_label] == pytest.approx(want.predictions[has_label], abs=1e-4)


def test_the_reference_is_patched_alike_and_earlier_options_stay(tmp_path, base):
    trainer = build(Case("DPO"), base, tmp_path, change_model=lambda model: longctx.patch(model, share_prefixes=False))
    longctx.patch_trainer(trainer, attention_backend="torch")
    for options in map(options_of, (trainer.model, trainer.ref_model)):
        assert (options.share_prefixes, options.attention_backend) == (False, "torch")


def test_patching_twice_is_patching_once(tmp_path, base):
    case = Case("SFT", packs=True, **SMALL)
    got = run(case, base, tmp_path, lambda trainer: longctx.patch_trainer(longctx.patch_trainer(trainer)))
    assert_same_run(got, run_stock(case, base, tmp_path))


def test_mixed_precision_applies_to_the_model_and_its_reference(tmp_path, base):
    trainer = longctx.patch_trainer(build(Case("DPO", **SMALL), base, tmp_path, bf16=True))
    dtypes = set()
    for model in (trainer.model, trainer.ref_model):
        attention = model.model.layers[0].self_attn
        attention.q_proj.register_forward_hook(lambda _module, _inputs, output: dtypes.add(output.dtype))
    trainer.train()
    assert dtypes == {torch.bfloat16}
    assert trainer.state.log_history[0]["loss"] == pytest.approx(0.6931, abs=1e-3)  # both gave the same


@pytest.mark.parametrize(
    ("case", "size", "message"),
    [
        (Case("Trainer", {"neftune_noise_alpha": 5}), 2, "Trainer sequence parallelism: neftune_noise_alpha"),
        (Case("Trainer", {"train_sampling_strategy": "batch_rebalance"}), 2, "batch_rebalance"),
        (Case("Trainer", {"use_liger_kernel": True}), 1, "use_liger_kernel"),
        (Case("Reward"), 2, "RewardTrainer sequence parallelism"),
        (Case("RLOO", {"num_generations": 2}), 1, "does not know TRL's RLOOTrainer"),
    ],
    ids=str,
)
def test_what_cannot_be_exact_is_refused_and_left_unpatched(tmp_path, base, case, size, message):
    trainer = build(case, base, tmp_path, change_model=as_reward_model if case.trainer == "Reward" else lambda m: m)
    with pytest.raises(NotImplementedError, match=message):
        longctx.patch_trainer(trainer, sequence_parallel_size=size)
    assert options_of(trainer.model) is None


def test_bad_arguments(tmp_path, base):
    trainer = build(Case("Trainer"), base, tmp_path)
    for keywords, error, message in [
        ({"sequence_parallel_size": 2}, ValueError, "must divide the trainer's number of processes, which is 1"),
        ({"sequence_parallel_size": 0}, ValueError, "must divide"),
        ({"sequence_parallel_size": "2"}, TypeError, "must be an integer"),
        ({"offload": True}, TypeError, "offload"),
        ({"attention_backend": "flash"}, ValueError, "flash"),
    ]:
        with pytest.raises(error, match=message):
            longctx.patch_trainer(trainer, **keywords)
        assert options_of(trainer.model) is None
    with pytest.raises(TypeError, match="not a LlamaForCausalLM"):
        longctx.patch_trainer(trainer.model)
    with pytest.raises(NotImplementedError, match="model_init"):
        longctx.patch_trainer(Trainer(args=TrainingArguments(tmp_path, use_cpu=True), model_init=lambda: tiny_model()))
