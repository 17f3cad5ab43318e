"""Other people's trainers move a patched model's weights exactly as they move a stock one's."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening, Trainer, TrainingArguments

import longctx
from tests.hf.models import assert_same_gradients, random_documents, tiny_model
from tests.probes import attention_forwards
from tests.tokenizer import character_tokenizer

SETTINGS = {
    "max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "sgd",
    "learning_rate": 0.1, "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no",
    "gradient_checkpointing": True, "disable_tqdm": True,
}  # fmt: skip
ATTENTION_FORWARDS = 2 * 2 * 2  # steps, micro-batches, layers


@pytest.fixture
def rows():
    documents = [document.tolist() for document in random_documents(9, 17, 4, 12, 20, 7, 11, 5)]
    return Dataset.from_dict({"input_ids": documents, "labels": documents})


def lora():
    torch.manual_seed(0)
    return LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")


def trained(trainer):
    """How far each weight moved, the number of attention kernels that took, and the loss afterwards."""
    before = {name: p.detach().clone() for name, p in trainer.model.named_parameters() if p.requires_grad}
    with attention_forwards() as forwards:
        trainer.train()
    moved = {name: trainer.model.get_parameter(name).detach() - before[name] for name in before}
    return moved, len(forwards), trainer.evaluate()["eval_loss"]


def assert_same_training(patched, stock):
    assert_same_gradients(patched[0], stock[0], tolerance=1e-3)
    assert patched[1] == ATTENTION_FORWARDS
    assert patched[2] == pytest.approx(stock[2], rel=1e-5)


@pytest.mark.parametrize("peft", [False, True])
@pytest.mark.parametrize("flatten", [False, True])
def test_trainer(tmp_path, rows, peft, flatten):
    def run(model, collator):
        model = get_peft_model(model, lora()) if peft else model
        arguments = TrainingArguments(tmp_path, **SETTINGS)
        return trained(Trainer(model, arguments, collator, train_dataset=rows, eval_dataset=rows))

    rows = rows.map(lambda row: {"labels": [-100, *row["labels"][1:]]})
    padding = DataCollatorForSeq2Seq(character_tokenizer())
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True) if flatten else padding
    assert_same_training(run(longctx.patch(tiny_model()), collator), run(tiny_model(), padding))


@pytest.mark.parametrize("peft", [False, True])
@pytest.mark.parametrize("padding_free", [False, True])
def test_sft_trainer(tmp_path, rows, peft, padding_free, monkeypatch):
    trl = pytest.importorskip("trl")
    monkeypatch.setenv("CI", "1")  # or TRL reports each trainer to the Hub

    def run(model, padding_free):
        arguments = trl.SFTConfig(str(tmp_path), padding_free=padding_free, max_length=None, **SETTINGS)
        data = {"train_dataset": rows, "eval_dataset": rows, "processing_class": character_tokenizer()}
        return trained(trl.SFTTrainer(model, arguments, peft_config=lora() if peft else None, **data))

    assert_same_training(run(longctx.patch(tiny_model()), padding_free), run(tiny_model(), False))
