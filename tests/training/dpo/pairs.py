"""Preference rows, and TRL's DPOTrainer on them as the oracle."""

import numpy as np
import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.hf.models import assert_same_gradients
from tests.training.runs import read_metrics, weights_moved

METRICS = ("loss", "rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected")
# Each step takes all the pairs. DPO's first gradient is the same for any reference, so there are several.
STEPS = {"optim": "sgd", "learning_rate": 0.02, "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 3}
DPO = {"objective": "dpo", "gradient_accumulation_steps": 8, **STEPS}


def random_pairs(count=5, seed=0):
    rng = np.random.default_rng(seed)

    def text(least, most):
        return "".join(rng.choice(list("abcdefgh "), rng.integers(least, most)))

    rows = [{"prompt": text(1, 25), "chosen": text(1, 12), "rejected": text(1, 12)} for _ in range(count)]
    rows[0]["prompt"] = ""  # only BOS is shared
    rows[1]["rejected"] = rows[1]["chosen"][:3] + "xyz"  # the answers begin alike
    return rows


def trl_trains(model, tokenizer_folder, rows, folder, held_out=None, **keys):
    """Return the trained model, each step's metrics, and the evaluation after the last."""
    import trl

    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": len(rows), "per_device_eval_batch_size": 99, "logging_steps": 1}
    config = trl.DPOConfig(str(folder / "trl"), gradient_checkpointing=False, **settings, **STEPS | keys)
    trainer = trl.DPOTrainer(
        model,
        args=config,
        train_dataset=Dataset.from_list(rows),
        eval_dataset=held_out and Dataset.from_list(held_out),
        processing_class=AutoTokenizer.from_pretrained(tokenizer_folder),
    )
    trainer.train()
    steps = trainer.state.log_history[: config.max_steps]
    return trainer.model, steps, trainer.evaluate() if held_out else {}


def assert_as_trl(run, start, oracle):
    trained, steps, evaluation = oracle
    before, after = (AutoModelForCausalLM.from_pretrained(folder) for folder in (start, run / "final"))
    assert_same_gradients(weights_moved(before, after), weights_moved(before, trained), tolerance=1e-3)
    metrics = read_metrics(run)
    for number, (got, want) in enumerate(zip(metrics, steps, strict=True)):
        names = (*METRICS, "grad_norm", *["rewards/accuracies"] * bool(number))  # at first, all margins are rounding
        assert {name: got[name] for name in names} == pytest.approx({name: want[name] for name in names}, 1e-3, 1e-4)
    for name in (f"eval_{name}" for name in (*METRICS, "rewards/accuracies") if evaluation):
        assert metrics[-1][name] == pytest.approx(evaluation[name], rel=1e-3, abs=1e-4), name
