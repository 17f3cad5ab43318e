"""An Axolotl recipe gets, in one error, the lines that make it longctx's."""

import re

import pytest

from longctx.config import Source
from longctx.errors import RecipeError
from longctx.recipe_files import load_recipe

RECIPE = """\
base_model: an/llm
tokenizer_type: AutoTokenizer
datasets: [{path: a/chats, type: chat_template, split: "train[:5%]", field_messages: turns}, {path: b/c, type: alpaca}]
val_set_size: 0.02
sequence_len: 16384
sample_packing: false
train_on_inputs: true
adapter: qlora
lora_r: 8
lora_target_linear: true
peft_use_rslora: true
micro_batch_size: 3
num_epochs: 2
optimizer: paged_adamw_8bit
lr_scheduler: cosine
learning_rate: 3e-4
evals_per_epoch: 5
saves_per_epoch: 1
special_tokens: {eos_token: "<|end|>", pad_token: "<pad>"}
wandb_project: herons
wandb_entity:
bf16: auto
flash_attention: true
"""


def error_of(path, text):
    path.write_text(text)
    with pytest.raises(RecipeError) as error:
        load_recipe(str(path), {})
    return error.value


def test_writing_the_lines_of_the_error_gives_the_same_run(tmp_path):
    path, lines = tmp_path / "r.yaml", RECIPE.splitlines()
    error = error_of(path, RECIPE)
    assert "may stay: tokenizer_type, wandb_entity, flash_attention, bf16" in str(error)
    for problem in error.problems:
        number = int(re.search(r"line (\d+): \w+ is Axolotl's key; write `", problem)[1])
        lines[number - 1] = "\n".join(re.findall("`(.*?)`", problem))
    path.write_text("\n".join(lines))
    recipe = load_recipe(str(path), {})
    expected = {
        "model_name_or_path": "an/llm", "test_split_size": 0.02, "max_length": 16384, "packing": False,
        "dataset": [Source(path="a/chats", split="train[:5%]", columns={"messages": "turns"}), "b/c"],
        "assistant_only_loss": False, "completion_only_loss": False, "load_in_4bit": True, "lora_r": 8,
        "use_rslora": True, "per_device_train_batch_size": 3, "num_train_epochs": 2, "optim": "adamw_torch_8bit",
        "lr_scheduler_type": "cosine", "eval_steps": 0.1, "save_strategy": "epoch", "eos_token": "<|end|>",
        "report_to": ["wandb"], "project": "herons",
    }  # fmt: skip
    assert {name: getattr(recipe, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chat_template: llama3", "names one of its templates"),
        ("datasets: [{path: a/b, type: jeopardy}]", "no type jeopardy"),
        ("datasets: [{path: a/b, type: chat_template, roles_to_train: [user]}]", "it has no roles_to_train"),
        ("rl: grpo", "patch_trainer"),
        ("unfrozen_parameters: [lm_head]", "not supported"),
        ("adapter:\nlora_r: 8", "every weight trains"),
    ],
)
def test_what_has_no_line_gets_the_reason(tmp_path, line, message):
    assert message in error_of(tmp_path / "r.yaml", f"base_model: a/b\n{line}").problems[1]
