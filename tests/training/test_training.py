import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from longctx.cli import main
from tests.hf.models import random_documents, tiny_config, tiny_model
from tests.training.runs import (
    ONE_SGD_STEP,
    assert_took_the_large_batchs_step,
    flags,
    labelled_rows,
    logits_after_training,
    one_large_batch,
    read_metrics,
    save_model,
    train,
    weights_moved,
    write_rows,
)


@pytest.fixture
def rows():
    return labelled_rows(60, 3, 41, 15, 2, 33, 64, 9)


@pytest.fixture
def base(tmp_path, rows):
    return {"model_name_or_path": save_model(tmp_path / "model"), "dataset": write_rows(tmp_path / "d.jsonl", rows)}


@pytest.mark.parametrize(
    ("packing", "size", "accumulation"), [(True, 1, 8), (True, 8, 1), (False, 3, 3), (False, 1, 8)]
)
def test_accumulation_equals_one_large_batch(tmp_path, base, rows, packing, size, accumulation):
    batching = {"packing": packing, "per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    train(tmp_path / "run", **base, **ONE_SGD_STEP, **batching)
    assert_took_the_large_batchs_step(tmp_path / "run", rows)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gemma3_multimodal"])
def test_other_families_with_no_tokenizer(tmp_path, base, rows, family):
    base["model_name_or_path"] = save_model(tmp_path / family, family, tokenizer=False)
    train(tmp_path / "run", **base, **ONE_SGD_STEP, gradient_accumulation_steps=8)
    assert_took_the_large_batchs_step(tmp_path / "run", rows, family)


def test_epochs_see_every_row_once_and_max_steps_goes_on(tmp_path, base, rows):
    tokens = sum(len(row["labels"]) for row in rows)
    settings = {"packing": False, "per_device_train_batch_size": 3, "save_final": False, **base}
    by_epochs = train(tmp_path / "a", num_train_epochs=2, **settings)
    by_steps = train(tmp_path / "b", max_steps=7, **settings)
    assert [sum(step["tokens"] for step in by_epochs[i : i + 3]) for i in (0, 3)] == [tokens, tokens]
    assert [step["tokens"] for step in by_steps[:6]] == [step["tokens"] for step in by_epochs]
    assert [step["step"] for step in by_steps] == list(range(1, 8))
    assert not (tmp_path / "a" / "final").exists()


def test_adamw_and_its_schedule_follow_pytorchs_on_the_stock_model(tmp_path, base, rows):
    settings = {"learning_rate": 1e-2, "adam_beta1": 0.5, "adam_beta2": 0.6, "weight_decay": 2, "max_grad_norm": 0}
    metrics = train(tmp_path / "run", **base, **settings, max_steps=4, gradient_accumulation_steps=8)
    stock = tiny_model()
    groups = [{"params": [p], "weight_decay": 2 * (p.ndim > 1)} for p in stock.parameters()]
    optimizer = torch.optim.AdamW(groups, 1e-2, (0.5, 0.6))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 4)
    for step in metrics:
        assert step["loss"] == pytest.approx(one_large_batch(stock, rows)[0], rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def test_small_updates_add_up_in_bfloat16(tmp_path, base):
    """Each step moves a norm's weight, near 1, by at most 1e-3: a quarter of what bfloat16 can resolve there."""
    constant = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "per_device_train_batch_size": 8}
    train(tmp_path / "run", **base, dtype="bfloat16", max_steps=20, **constant)
    final = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "final")
    assert final.dtype == torch.bfloat16
    assert weights_moved(tiny_model().bfloat16(), final)["model.norm.weight"].abs().median() >= 2**-8


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"rope_type": "yarn", "rope_factor": 4}),
        ("qwen2", {"lora_target_modules": "q_proj,lm_head"}),
        ("qwen2", {"lora_modules_to_save": "embed_tokens"}),
        ("qwen3_moe", {}),
        ("gemma3_multimodal", {"rope_type": "linear", "rope_factor": 2, "rope_theta": 1e5}),
    ],
)
def test_final_and_adapter_give_the_trained_models_logits(tmp_path, base, monkeypatch, family, keys):
    tokens = random_documents(40)[0][None]
    trained = logits_after_training(monkeypatch, tokens)
    monkeypatch.setattr("longctx.models.export.weight_files.FILE_BYTES", 20000)
    base["model_name_or_path"] = save_model(tmp_path / family, family)
    train(tmp_path / "run", **base, lora_r=4, learning_rate=1e-2, **keys)
    assert len(list((tmp_path / "run" / "final").glob("*.safetensors"))) > 1
    final = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "final")
    original = AutoModelForCausalLM.from_pretrained(base["model_name_or_path"])
    assert not torch.allclose(original(tokens).logits, trained[0], atol=1e-2)
    if "rope_type" in keys:
        original = AutoModelForCausalLM.from_pretrained(base["model_name_or_path"], config=final.config)
    for model in (final, PeftModel.from_pretrained(original, tmp_path / "run" / "adapter")):
        torch.testing.assert_close(model(tokens).logits, trained[0], atol=1e-4, rtol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "run" / "final").eos_token == "</s>"


def test_the_resolved_recipe_repeats_the_run(tmp_path, base):
    tiny_config().save_pretrained(tmp_path / "config only")
    base["model_name_or_path"] = tmp_path / "config only"
    first = train(tmp_path / "a", **base, random_init=True, learning_rate=1e-3, warmup_steps=0.5)
    assert main(["train", str(tmp_path / "a" / "resolved_recipe.yaml"), "--overwrite_output_dir"]) == 0
    assert [step["loss"] for step in read_metrics(tmp_path / "a")] == pytest.approx([step["loss"] for step in first])
    assert [step["learning_rate"] for step in first] == [0, 5e-4, 1e-3, 5e-4]


def test_generation_settings_that_transformers_will_not_save_do_not_cost_the_run(tmp_path, base):
    (base["model_name_or_path"] / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": false}')
    train(tmp_path / "run", **base, max_steps=1)
    assert json.loads((tmp_path / "run/final/generation_config.json").read_text())["temperature"] == 0.6


def test_a_diverged_run_stops_and_saves_nothing(tmp_path, base, capsys):
    keys = flags(**base, optim="sgd", learning_rate=1e30, max_grad_norm=0, max_length=64, output_dir=tmp_path / "run")
    assert main(["train", *keys]) == 1
    assert "lower learning_rate" in capsys.readouterr().err
    assert not (tmp_path / "run" / "final").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [{}, {"lora_r": 8}], ids=["all weights", "lora"])
def test_bfloat16_on_a_gpu_follows_float32(tmp_path, base, keys):
    shape = {"hidden_size": 256, "head_dim": 128, "initializer_range": 0.04}
    base["model_name_or_path"] = save_model(tmp_path / "wide", "qwen3", **shape)
    runs = [
        train(tmp_path / dtype, **base, **keys, dtype=dtype, learning_rate=1e-3, max_steps=8)
        for dtype in ("bfloat16", "float32")
    ]
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in runs[0]] == pytest.approx([step[name] for step in runs[1]], rel=0.03)


@pytest.mark.hub
@pytest.mark.slow
def test_quickstart_starts_from_the_real_models_loss(tmp_path):
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    (tmp_path / "text.txt").write_text(text := Path(json.__file__).read_text()[:300])
    keys = flags(dataset=tmp_path / "text.txt", max_steps=2, dtype="float32", output_dir=tmp_path, save_final=False)
    assert main(["train", "quickstart-cpu", *keys]) == 0
    tokens = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])
    first, second = (step["loss"] for step in read_metrics(tmp_path))
    assert first == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-4)
    assert second < first
