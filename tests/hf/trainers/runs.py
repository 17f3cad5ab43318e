"""Small runs of each trainer, patched or stock, and the comparison of two such runs."""

import contextlib
import dataclasses
import os
import random
import re
import string
from functools import partial
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import longctx
from longctx._compat.accelerate import reset_state
from tests.hf.families import tiny_family
from tests.hf.models import FAMILIES, assert_same_gradients, packed, tiny_model
from tests.hf.trainers.engines import engine_settings
from tests.tokenizer import character_tokenizer

SETTINGS = {
    "num_train_epochs": 1, "gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.05,
    "max_grad_norm": 1e6, "logging_steps": 1, "bf16": False, "use_cpu": True, "report_to": "none",
    "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False,
}  # fmt: skip
GRPO_SETTINGS = {"num_generations": 2, "max_completion_length": 6, "beta": 0.1, "max_steps": 2, "temperature": 0.8}
_SAME_DATA_AS = {"SFT": "Trainer", "Reward": "DPO", "Distillation": "GRPO", "RLOO": "GRPO"}
_TIMES = ("runtime", "_per_second", "_time", "total_flos")


@dataclasses.dataclass(frozen=True)
class Case:
    """A run. With 2 groups, 9 rows end in a batch that leaves one group without a row, and 7 in one of 2 and 1 rows."""

    trainer: str
    settings: dict = dataclasses.field(default_factory=dict)
    keywords: dict = dataclasses.field(default_factory=dict)  # of the trainer
    family: str = "llama"
    config: dict = dataclasses.field(default_factory=dict)
    lora: bool = False
    packs: bool = False  # with a label on every token. The stock trainer gets the documents padded instead.
    streams: bool = False
    resumes: bool = False  # from the first step's checkpoint
    subclass: type | None = None  # of Trainer
    unlike_logs: tuple = ()
    rows: int = 9
    evaluation_rows: int = 7
    engine: str = "ddp"

    def __str__(self):
        changed = {name: value for name, value in vars(self).items() if value != getattr(Case(""), name)}
        return re.sub(r"<function (\S+) at \w+>", r"\1", str(changed))  # xdist's workers must agree on a test's id


class Result(NamedTuple):
    moved: dict  # how far each trained weight
    logs: list


def text(generator, shortest, longest):
    return "".join(generator.choices(string.ascii_lowercase + " ", k=generator.randint(shortest, longest)))


def dataset(trainer, rows, seed):
    """Rows of uneven lengths, with uneven numbers of targets."""
    generator, tokenizer, made = random.Random(seed), character_tokenizer(), []
    for number in range(rows):
        prompt, answer, other = text(generator, 3, 30), text(generator, 1, 12), text(generator, 1, 12)
        tokens = tokenizer.encode(prompt + answer)
        by_trainer = {
            "Trainer": {"input_ids": tokens, "labels": [-100] * len(prompt) + tokens[len(prompt) :]},
            "DPO": {"prompt": prompt, "chosen": answer, "rejected": other},
            "KTO": {"prompt": prompt, "completion": answer, "label": number % 3 > 0},
            "GRPO": {"prompt": prompt},
        }
        made.append(by_trainer[_SAME_DATA_AS.get(trainer, trainer)])
    return Dataset.from_list(made)


def pack_with_crossing_labels(rows):
    """Packs a batch into one row, with a label on each document's first token too."""
    labels = [torch.tensor([row["input_ids"][0], *row["labels"][1:]]) for row in rows]
    return packed([torch.tensor(row["input_ids"]) for row in rows]) | {"labels": torch.cat(labels)[None]}


def letters_reward(completion_ids, **_):
    """Ranks that must not be listened to give other rewards."""
    noise = random.random if os.environ.get("IS_FOLLOWER") else float
    return [sum(token % 7 for token in tokens) / 10 + noise() for tokens in completion_ids]


def fixed_rollouts(prompts, trainer):
    """Completions that depend on the prompt and the step, and not on how prompts are divided among processes."""
    tokenizer, step = character_tokenizer("$A"), trainer.state.global_step
    texts = [text(random.Random(f"{prompt} {place % 2} {step}"), 1, 6) for place, prompt in enumerate(prompts)]
    return {"prompt_ids": tokenizer(prompts).input_ids, "completion_ids": tokenizer(texts).input_ids, "logprobs": None}


def lora_config():
    return LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")


def save_base(case, folder):
    """TRL loads a reference model from the folder that the model came from."""
    (tiny_model if case.family in FAMILIES else tiny_family)(case.family, **case.config).save_pretrained(folder)
    return folder


def build(case, base, output, batch_size=2, *, stock=False, change_model=lambda model: model, **settings):
    """Return a trainer that is not patched yet."""
    settings = SETTINGS | (GRPO_SETTINGS if case.trainer == "GRPO" else {}) | case.settings | settings
    settings |= {"per_device_train_batch_size": batch_size, "per_device_eval_batch_size": batch_size}
    make_arguments = TrainingArguments if case.trainer == "Trainer" else getattr(trl, f"{case.trainer}Config")
    arguments = make_arguments(str(output), **settings)
    model, tokenizer = change_model(AutoModelForCausalLM.from_pretrained(base)), character_tokenizer()
    data = dataset(case.trainer, case.rows, 0), dataset(case.trainer, case.evaluation_rows, 1)
    if settings.get("precompute_ref_log_probs"):  # TRL's ranks share those through the dataset's cache folder
        data = [Dataset.from_generator(partial(iter, rows.to_list()), cache_dir=str(output)) for rows in data]
    if case.streams:
        data = [rows.to_iterable_dataset(num_shards=2) for rows in data]
    keywords = {"args": arguments, "train_dataset": data[0], "eval_dataset": data[1], "processing_class": tokenizer}
    keywords |= case.keywords
    if case.packs and not stock:
        keywords["data_collator"] = pack_with_crossing_labels
    elif case.trainer == "Trainer":
        keywords.setdefault("data_collator", DataCollatorForSeq2Seq(tokenizer))
    if case.trainer in ("GRPO", "RLOO"):
        keywords["reward_funcs"] = letters_reward
    if case.trainer == "Trainer":
        torch.manual_seed(0)
        trainer = (case.subclass or Trainer)(get_peft_model(model, lora_config()) if case.lora else model, **keywords)
    else:
        peft_config = lora_config() if case.lora else None
        trainer = getattr(trl, f"{case.trainer}Trainer")(model, peft_config=peft_config, **keywords)
    trainer.remove_callback(PrinterCallback)
    return trainer


def trained_weights(model):
    def whole(parameter):
        if hasattr(parameter, "ds_id"):
            import deepspeed

            with deepspeed.zero.GatheredParameters(parameter):
                return parameter.detach().clone()
        return parameter.full_tensor().detach() if isinstance(parameter, DTensor) else parameter.detach().clone()

    for module in model.modules():
        getattr(module, "reshard", lambda: None)()
    return {name: whole(parameter).cpu() for name, parameter in model.named_parameters() if parameter.requires_grad}


def finish(trainer, resume_from=None, unlike_logs=()):
    """Train and then evaluate."""
    before = trained_weights(trainer.model)
    trainer.train(resume_from_checkpoint=resume_from)
    moved = {name: weight - before[name] for name, weight in trained_weights(trainer.model).items()}
    trainer.evaluate()
    left_out = _TIMES + unlike_logs
    logs = [{k: v for k, v in line.items() if not k.endswith(left_out)} for line in trainer.state.log_history]
    return Result(moved, logs)


def run(case, base, output, prepare=lambda trainer: trainer, **keywords):
    def once(resume_from=None, **settings):
        with fresh_accelerate(), engine_settings("ddp" if keywords.get("stock") else case.engine) as for_engine:
            trainer = build(case, base, output, **for_engine | keywords | settings)
            return finish(prepare(trainer), resume_from, case.unlike_logs)

    if not case.resumes:
        return once()
    once(save_strategy="steps", save_steps=1)
    return once(resume_from=str(output / "checkpoint-1"))


def run_stock(case, base, output, groups=1):
    """Run the oracle: the stock trainer in one process, on the global batch."""
    return run(case, base, output, batch_size=2 * groups, stock=True)


def patch_and_scramble(trainer, size, **keywords):
    """Patch the trainer, and give each group's later ranks other random numbers, which must change nothing."""
    assert longctx.patch_trainer(trainer, sequence_parallel_size=size, **keywords) is trainer
    if dist.get_rank() % size:
        torch.manual_seed(100 + dist.get_rank())
        os.environ["IS_FOLLOWER"] = "1"
    return trainer


@contextlib.contextmanager
def fresh_accelerate():
    """A trainer leaves its device, precision and engine in the environment and in accelerate's globals."""
    reset_state()
    try:
        with mock.patch.dict(os.environ, TRL_EXPERIMENTAL_SILENCE="1", CI="1"):  # CI turns off TRL's telemetry
            yield
    finally:
        reset_state()
        unset_hf_deepspeed_config()


def assert_same_run(got, want, tolerance=1e-3):
    assert_same_gradients(got.moved, want.moved, tolerance)
    assert any(weight.any() for weight in want.moved.values())
    assert len(got.logs) == len(want.logs)
    for got_line, wanted_line in zip(got.logs, want.logs, strict=True):
        assert got_line == pytest.approx(wanted_line, rel=tolerance, abs=tolerance / 50), (got_line, wanted_line)
