"""A recipe that is written for TRL's scripts trains the same model as TRL's own trainer does."""

import json
import shlex

import datasets
import pytest
import torch
import trl
import yaml
from transformers import AutoModelForCausalLM

from longctx.cli import main
from tests.hf.models import assert_same_gradients
from tests.training.runs import read_metrics, save_model, weights_moved, write_rows

# Every step takes all rows, so that their order does not matter. The longest conversation and pair are truncated.
COMMON = """
model_revision: main
attn_implementation: sdpa
bf16: false
use_cpu: true
gradient_checkpointing: false
logging_steps: 1
save_strategy: "no"
report_to: none
max_steps: -1
learning_rate: 1.0e-3
adam_epsilon: 1.0e-4
weight_decay: 0.1
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.2}
"""
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
WORDS = ["heron", "a grey wagtail", "owl", "two swifts above the mill", "wren"]
CHAT = [[{"role": "user", "content": f"Who is {word}?"}, {"role": "assistant", "content": word}] for word in WORDS]
PAIRS = [{"prompt": f"Who is {word}?", "chosen": f" {word}", "rejected": " I do not know"} for word in WORDS]
CASES = {
    "text": ("sft", [{"body": f"I saw {word}."} for word in WORDS], {"dataset_text_field": "body"}),
    "chat": ("sft", [{"messages": messages} for messages in CHAT], {"max_length": 48}),
    "prompts": ("sft", [{"prompt": "I saw ", "completion": word} for word in WORDS], {"completion_only_loss": False}),
    "dpo": ("dpo", PAIRS, {"max_length": 50, "beta": 0.3, "loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}),
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the recipes ask for the CPU")
@pytest.mark.parametrize("case", CASES)
def test_against_trls_trainer(tmp_path, case):
    objective, rows, keys = CASES[case]
    model = save_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    keys = yaml.safe_load(COMMON) | {"max_length": 64, "output_dir": str(tmp_path / "run")} | keys
    keys |= {"model_name_or_path": str(model), "dataset_name": str(write_rows(tmp_path / "rows.jsonl", rows))}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(keys))
    assert main(["train", "--config", str(tmp_path / "recipe.yaml")]) == 0

    config, trainer = (trl.DPOConfig, trl.DPOTrainer) if objective == "dpo" else (trl.SFTConfig, trl.SFTTrainer)
    parser = trl.TrlParser((trl.ScriptArguments, config, trl.ModelConfig))
    flags = ["--config", str(tmp_path / "recipe.yaml"), "--output_dir", str(tmp_path / "trl")]
    stock = trainer(
        str(model), args=parser.parse_args_and_config(flags)[1], train_dataset=datasets.Dataset.from_list(rows)
    )
    stock.train()

    for name in ("loss", "learning_rate"):
        theirs = [step[name] for step in stock.state.log_history if name in step]
        assert [step[name] for step in read_metrics(tmp_path / "run")] == pytest.approx(theirs, rel=1e-4)
    start, ours = (AutoModelForCausalLM.from_pretrained(folder) for folder in (model, tmp_path / "run/final"))
    assert_same_gradients(weights_moved(start, ours), weights_moved(start, stock.model), tolerance=1e-3)


def test_a_recipe_in_the_handbooks_style_holds_rows_out_and_can_be_evaluated(tmp_path, capsys):
    rows = [row | {"notes": "not selected"} for row in PAIRS]
    entry = {"id": str(write_rows(tmp_path / "pairs.jsonl", rows)), "columns": ["prompt", "chosen", "rejected"]}
    keys = yaml.safe_load(COMMON) | {"model_name_or_path": str(save_model(tmp_path / "model")), "use_cpu": False}
    keys |= {"dataset_mixture": {"datasets": [entry], "test_split_size": 2, "seed": 1}, "eval_strategy": "epoch"}
    keys |= {"use_peft": True, "use_dora": True, "beta": 0.2, "max_length": 64, "output_dir": str(tmp_path / "run")}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(keys))
    assert main(["train", str(tmp_path / "recipe.yaml")]) == 0
    printed, metrics = capsys.readouterr().out, read_metrics(tmp_path / "run")
    assert "3 pairs" in printed
    assert ["eval_rewards/accuracies" in step for step in metrics] == [True] * 3
    assert main(shlex.split(printed.splitlines()[-1])[1:]) == 0
    results = json.loads((tmp_path / "run/eval/final/results.json").read_text())
    assert results["loss"] == pytest.approx(metrics[-1]["eval_loss"], rel=1e-4)
