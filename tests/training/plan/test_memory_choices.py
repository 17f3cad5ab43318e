"""What is kept, offloaded, recomputed or tiled never changes the gradient. 8-bit moments and 4-bit weights train."""

import dataclasses
import gc
import weakref

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from longctx.cli import main
from longctx.config import Recipe
from longctx.hf.patch import apply_patch
from longctx.hf.state import PatchOptions
from longctx.memory.capacity import GIB, GPU_SHARE
from longctx.memory.layer_plan import LayerPlan
from longctx.models.loading import dry_run, load_model
from longctx.models.spec import ModelSpec
from longctx.training.engines.ddp_8bit import Ddp8BitEngine
from longctx.training.optimizer import build_optimizer
from longctx.training.plan.fit import fit
from longctx.training.plan.hardware import Hardware
from tests.hf.models import assert_same_gradients, each_alone, gradients, random_documents, tiny_config, tiny_model
from tests.memory.test_recompute import count_calls, loss_of, with_lora
from tests.parallel.ranks import on_ranks
from tests.probes import attention_forwards
from tests.training.runs import (
    ENGINES,
    ONE_SGD_STEP,
    assert_took_the_large_batchs_step,
    flags,
    labelled_rows,
    read_metrics,
    run_commands,
    save_model,
    train,
    write_rows,
)

PLANS = [LayerPlan(kept=2), LayerPlan(1, 1, 1, 1), LayerPlan(0, 1, 2, 3), LayerPlan(1, 0, 0, 40)]
WIDE = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05}


@pytest.mark.parametrize("plan", PLANS, ids=str)
@pytest.mark.parametrize(("family", "lora"), [("llama", True), ("phi3", False), ("gemma3", False)])
def test_each_choice_gives_the_stock_gradient(family, lora, plan):
    stock, model = (with_lora(tiny_model(family)) if lora else tiny_model(family) for _ in range(2))
    apply_patch(model, PatchOptions(plan=plan))
    documents = random_documents(17, 9)
    with attention_forwards() as forwards:
        got = gradients(model, loss_of(model, documents))
    assert len(forwards) == 2 + plan.recomputed
    assert_same_gradients(got, each_alone(stock, documents)[2])


def test_a_tile_runs_twice_and_its_input_is_freed_without_the_garbage_collector():
    model, inputs = apply_patch(tiny_model(), PatchOptions(plan=LayerPlan(kept=1, mlp_tiles=3))), []
    tiled, kept = (count_calls(layer.mlp.up_proj) for layer in model.model.layers)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, x: inputs.append(weakref.ref(x[0].untyped_storage())))
    gc.disable()
    try:
        loss = loss_of(model, random_documents(20))
        assert inputs[0]() is None
        loss.backward()
        assert inputs[1]() is None
    finally:
        gc.enable()
    assert (len(tiled), len(kept)) == (6, 1)


@pytest.mark.parametrize("engine", ENGINES)
def test_on_every_engine_with_rows_of_other_lengths_on_each_rank(tmp_path, engine):
    rows = labelled_rows(60, 3, 41, 15)
    keys = {
        "model_name_or_path": save_model(tmp_path / "model", "qwen2"),
        "dataset": write_rows(tmp_path / "d.jsonl", rows),
    }
    keys |= ONE_SGD_STEP | {"engine": engine, "packing": False, "gradient_accumulation_steps": 4}
    runs = {
        "tiled": {"mlp_tiles": 4, "recomputed_layers": 1, "offload_activations": True},
        "shared": {
            "mlp_tiles": 2,
            "recomputed_layers": 1,
            "kept_layers": 1,
            "sequence_parallel_size": 2,
            "ring_size": 2,
        },
        "planned": {"gpu_memory_gib": 80},
    }
    on_ranks(2, run_commands, [("train", keys | own | {"output_dir": tmp_path / n}, None) for n, own in runs.items()])
    for name in runs:
        assert_took_the_large_batchs_step(tmp_path / name, rows, "qwen2")


def test_training_follows_the_plan_for_a_small_gpu(tmp_path, capsys):
    rows = labelled_rows(250)
    keys = {"model_name_or_path": save_model(tmp_path / "model"), "dataset": write_rows(tmp_path / "d.jsonl", rows)}
    keys |= ONE_SGD_STEP | {
        "max_length": 250,
        "dtype": "float32",
        "host_memory_gib": 1e-3,
    }  # enough for the export, and not for one page
    recipe = Recipe(model_name_or_path="m", engine="ddp", optim="sgd", dtype="float32", max_length=250)
    recipe = dataclasses.replace(recipe, kept_layers=0, recomputed_layers=1, mlp_tiles=8)
    needed = fit(recipe, dry_run(recipe, ModelSpec(tiny_config())), Hardware.of(recipe)).gpu_peak
    keys["gpu_memory_gib"] = 1.001 * needed / GPU_SHARE / GIB
    with attention_forwards() as forwards:
        assert main(["train", *flags(**keys, output_dir=tmp_path / "run")]) == 0
    assert "attend twice" in capsys.readouterr().out
    assert len(forwards) == 3
    assert_took_the_large_batchs_step(tmp_path / "run", rows, "llama")


@pytest.fixture
def wide(tmp_path):
    tiny_model(**WIDE).save_pretrained(tmp_path / "model")
    keys = {
        "model_name_or_path": tmp_path / "model",
        "dataset": write_rows(tmp_path / "d.jsonl", labelled_rows(60, 50)),
    }
    return keys | {"max_length": 64, "max_steps": 8, "learning_rate": 3e-3, "lr_scheduler_type": "constant"}


def losses(folder):
    return [step["loss"] for step in read_metrics(folder)]


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [{}, {"lora_r": 8}], ids=["all weights", "lora"])
def test_no_choice_changes_training_on_a_gpu(tmp_path, lora):
    model = save_model(tmp_path / "model", hidden_size=256, head_dim=128, initializer_range=0.04)
    keys = lora | {"model_name_or_path": model, "dataset": write_rows(tmp_path / "d.jsonl", labelled_rows(150, 90))}
    keys |= {"max_length": 256, "dtype": "bfloat16", "learning_rate": 1e-3, "max_steps": 4}
    choices = [{"kept_layers": 0}, {}, {"offload_activations": True}, {"mlp_tiles": 3, "recomputed_layers": 2}]
    want, *others = (train(tmp_path / str(i), **keys, **choice) for i, choice in enumerate(choices))
    for got in others:
        for name in ("loss", "grad_norm"):
            assert [step[name] for step in got] == pytest.approx([step[name] for step in want], rel=5e-3)


def test_8_bit_adamw_follows_adamw_and_resumes_exactly(tmp_path, wide):
    keys = wide | {"dtype": "bfloat16", "optim": "adamw_torch_8bit", "save_steps": 4}
    runs = {
        "plain": keys | {"optim": "adamw_torch"},
        "whole": keys,
        "resumed": keys | {"resume_from_checkpoint": tmp_path / "whole/checkpoint-4"},
    }
    run_commands([("train", own | {"output_dir": tmp_path / name}, None) for name, own in runs.items()])
    assert losses(tmp_path / "whole")[-1] < 0.8 * losses(tmp_path / "whole")[0]
    assert losses(tmp_path / "whole") == pytest.approx(losses(tmp_path / "plain"), rel=0.02)
    whole, resumed = ((tmp_path / name / "final/model.safetensors").read_bytes() for name in ("whole", "resumed"))
    assert whole == resumed


@torch.compiler.set_stance("force_eager")
def test_updates_far_below_a_bfloat16_step_add_up():
    recipe = Recipe(
        model_name_or_path="m", random_init=True, dtype="bfloat16", optim="adamw_torch_8bit", learning_rate=1e-4
    )
    model = load_model(recipe, ModelSpec(tiny_config(**WIDE)), torch.device("cpu"))
    optimizer, weight = build_optimizer(model, recipe), model.model.layers[0].mlp.up_proj.weight
    assert weight.dtype == torch.bfloat16
    weight.data.fill_(1.0)
    for _ in range(20):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert 1 - weight.float().mean().item() == pytest.approx(20e-4, rel=0.1)


def replicas_agree(keys):
    update = Ddp8BitEngine._update

    def checked(engine):
        norm = update(engine)
        bits = [p.detach().view(torch.uint8) for p in engine.model.parameters()]  # 4-bit codes may read as NaN
        first, second = engine.distributed.gather(bits)
        assert all(map(torch.equal, first, second))
        return norm

    Ddp8BitEngine._update = checked
    run_commands([("train", keys | own, None) for own in ({}, {"lora_r": 2, "load_in_4bit": True})])


def test_ranks_round_alike(tmp_path, wide):
    keys = {"dtype": "bfloat16", "optim": "adamw_torch_8bit", "max_steps": 2, "overwrite_output_dir": True}
    on_ranks(2, replicas_agree, wide | keys | {"output_dir": tmp_path / "run"})
    assert len(losses(tmp_path / "run")) == 2


def test_qlora_trains_resumes_and_exports_the_model_that_was_trained(tmp_path, wide):
    keys = wide | {"lora_r": 4, "load_in_4bit": True, "learning_rate": 1e-2, "mlp_tiles": 2, "save_steps": 4}
    resumed = {"output_dir": tmp_path / "resumed", "resume_from_checkpoint": tmp_path / "run/checkpoint-4"}
    run_commands([("train", keys | own, None) for own in ({"output_dir": tmp_path / "run"}, resumed)])
    assert losses(tmp_path / "run")[-1] < 0.95 * losses(tmp_path / "run")[0]
    assert losses(tmp_path / "resumed") == pytest.approx(losses(tmp_path / "run"), rel=1e-5)

    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"  # the run's, since each rounds a few weights its own way
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "model", quantization_config=settings, device_map=device)
    final, tokens = AutoModelForCausalLM.from_pretrained(tmp_path / "run/final"), random_documents(30)[0][None]
    assert not hasattr(final.config, "quantization_config")
    want = PeftModel.from_pretrained(base, tmp_path / "run/adapter").train()(tokens.to(device)).logits.cpu()
    torch.testing.assert_close(final(tokens).logits, want, atol=1e-4, rtol=1e-4)
