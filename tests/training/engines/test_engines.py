"""Each engine, on gloo ranks, takes the step that the stock model takes in one process on each document alone."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from longctx.cli import main
from longctx.training.engines import Engine
from longctx_kernels import runtime
from tests.hf.models import assert_same_gradients, tiny_model
from tests.parallel.ranks import in_processes, on_ranks
from tests.training.runs import (
    ENGINES,
    ONE_SGD_STEP,
    assert_took_the_large_batchs_step,
    flags,
    labelled_rows,
    read_metrics,
    run_commands,
    save_model,
    weights_moved,
    write_rows,
)


@pytest.fixture
def rows():
    return labelled_rows(60, 23, 41, 15, 33)


@pytest.fixture
def base(tmp_path, rows):
    model = save_model(tmp_path / "model", "qwen2")
    return {"model_name_or_path": model, "dataset": write_rows(tmp_path / "d.jsonl", rows), "packing": False}


@pytest.mark.parametrize(("ranks", "sharing", "ring"), [(2, 1, 1), (3, 3, 3), (4, 2, 1)])
@pytest.mark.parametrize("engine", ENGINES)
def test_five_rows_give_the_gradient_of_one_process(tmp_path, base, rows, engine, ranks, sharing, ring):
    keys = base | ONE_SGD_STEP | {"engine": engine, "sequence_parallel_size": sharing, "offload_activations": True}
    keys |= {"gradient_accumulation_steps": 6, "output_dir": tmp_path / "run"}
    micro_batches = -(-len(rows) * sharing // ranks)
    # The ring's count depends on which steps the window lets it skip.
    on_ranks(ranks, run_commands, [("train", keys, 2 * micro_batches if ring == 1 else None)])
    assert_took_the_large_batchs_step(tmp_path / "run", rows, "qwen2")


@pytest.mark.parametrize("engine", ENGINES[1:])
@pytest.mark.parametrize("lora", [False, True])
def test_several_steps_with_clipping_decay_and_offload_follow_ddp(tmp_path, base, engine, lora):
    keys = base | {"optim": "sgd", "learning_rate": 0.3, "max_steps": 3, "gradient_accumulation_steps": 2}
    keys |= {"weight_decay": 0.1}
    keys |= {"lora_r": 3} if lora else {"offload_optimizer": True, "offload_parameters": engine in ("fsdp", "zero3")}
    plain = {name: value for name, value in keys.items() if not name.startswith("offload")}
    runs = [plain | {"output_dir": tmp_path / "ddp"}, keys | {"engine": engine, "output_dir": tmp_path / engine}]
    on_ranks(2, run_commands, [("train", run, None) for run in runs])
    for name in ("loss", "grad_norm"):
        want, got = ([step[name] for step in read_metrics(run["output_dir"])] for run in runs)
        assert got == pytest.approx(want, rel=1e-5)
    finals = (AutoModelForCausalLM.from_pretrained(run["output_dir"] / "final") for run in runs)
    assert_same_gradients(*(weights_moved(tiny_model("qwen2"), final) for final in finals), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero1", "zero2", "zero3"])
def test_zeros_float32_sums_are_clipped_and_start_anew_in_each_step(tmp_path, base, engine):
    """The second step is short, and in it one rank has no row."""
    keys = base | {"optim": "sgd", "learning_rate": 0.3, "max_steps": 4, "gradient_accumulation_steps": 2}
    variants = [{}, {"engine": engine}, {"engine": engine, "offload_optimizer": True}]
    runs = [keys | own | {"dtype": "bfloat16", "output_dir": tmp_path / str(len(own))} for own in variants]
    on_ranks(2, run_commands, [("train", run, None) for run in runs])
    for name in ("loss", "grad_norm"):
        want, *others = ([step[name] for step in read_metrics(run["output_dir"])] for run in runs)
        assert others == [pytest.approx(want, rel=0.02)] * 2


@pytest.mark.parametrize(
    "engine", ["fsdp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("zero2", "zero3"))]
)
def test_fp8_follows_ddp(tmp_path, base, engine):
    keys = base | ONE_SGD_STEP | {"gradient_accumulation_steps": 2}
    fp8 = {"fp8_attention": True, "fp8_linear": True}
    for lora in ({}, {"lora_r": 3}):
        runs = [keys | lora | own for own in ({}, fp8, fp8 | {"engine": engine})]
        runs = [run | {"output_dir": tmp_path / f"{len(lora)}-{index}"} for index, run in enumerate(runs)]
        on_ranks(2, run_commands, [("train", run, None) for run in runs])
        exact, want, got = (read_metrics(run["output_dir"])[0]["grad_norm"] for run in runs)
        assert got == pytest.approx(want, rel=1e-4)
        assert 1e-4 < abs(got / exact - 1) < 0.1


@pytest.mark.parametrize("engine", ENGINES)
def test_check_passes_in_both_dtypes_and_random_weights_train(tmp_path, base, engine):
    keys = {
        "model_name_or_path": save_model(tmp_path / "moe", "qwen3_moe"),
        "engine": engine,
        "sequence_parallel_size": 2,
    }
    in_bfloat16 = keys | {"model_name_or_path": base["model_name_or_path"], "dtype": "bfloat16", "lora_r": 2}
    random = base | keys | {"random_init": True, "learning_rate": 1e-2, "max_steps": 10, "output_dir": tmp_path / "run"}
    on_ranks(2, run_commands, [("check", keys, None), ("check", in_bfloat16, None), ("train", random, None)])
    losses = [step["loss"] for step in read_metrics(tmp_path / "run")]
    assert sum(losses[5:]) < 0.9 * sum(losses[:5])
    head = AutoModelForCausalLM.from_pretrained(tmp_path / "run/final").model.embed_tokens.weight
    assert head.std().item() == pytest.approx(0.15, rel=0.1)
    assert torch.corrcoef(torch.stack([head[1:48].flatten(), head[50:].flatten()]))[0, 1].abs() < 0.2


def alone(_, engine, keys, tmp_path):
    """With no launcher: over NCCL on a GPU, and over gloo on a CPU."""
    runtime.INTERPRETED = False
    keys |= {"engine": engine, "dtype": "bfloat16"}
    backends, destroy = [], dist.destroy_process_group

    def noting_the_backend():
        backends.append(dist.get_backend())
        destroy()

    with mock.patch.object(dist, "destroy_process_group", noting_the_backend):
        run_commands([("check", keys, None), ("train", keys | {"output_dir": tmp_path / engine}, None)])
    assert backends == ["nccl" if torch.cuda.is_available() else "gloo"] * 2
    plain = {name: value for name, value in keys.items() if not name.startswith("offload")}
    run_commands([("train", plain | {"engine": "ddp", "output_dir": tmp_path / "ddp"}, None)])
    for name in ("loss", "grad_norm"):
        want, got = ([step[name] for step in read_metrics(tmp_path / run)] for run in ("ddp", engine))
        assert got == pytest.approx(want, rel=0.03)


@pytest.fixture
def wide(tmp_path, base):
    """The Hopper kernels' head dim."""
    shape = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 1024}
    model = save_model(tmp_path / "wide", "qwen3", hidden_size=64, initializer_range=0.04, **shape)
    return base | {"model_name_or_path": model, "learning_rate": 1e-3, "max_steps": 6, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize("engine", ["fsdp", "zero2", "zero3"])
@pytest.mark.parametrize("kind", ["all", *(pytest.param(k, marks=pytest.mark.gpu) for k in ("lora", "offload", "fp8"))])
def test_one_rank_trains_in_bfloat16_as_ddp_does(tmp_path, wide, engine, kind):
    keys = {
        "all": {},
        "lora": {"lora_r": 8},
        "offload": {"offload_optimizer": True, "offload_parameters": engine != "zero2", "offload_activations": True},
        "fp8": {"fp8_attention": True, "fp8_linear": True},
    }
    in_processes(1, alone, engine, wide | keys[kind], tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
def test_check_passes_on_ranks_that_share_a_gpu(wide, ranks):
    keys = wide | {"dtype": "bfloat16", "max_length": 1024, "sequence_parallel_size": ranks}
    commands = [("check", keys | {"ring_size": ring}, None) for ring in sorted({1, 2, ranks})]
    on_ranks(ranks, run_commands, commands, gpu=True)


def test_check_fails_when_the_gradient_is_wrong(base, monkeypatch, capsys):
    monkeypatch.setattr(Engine, "_backward", lambda self, loss: (1.1 * loss).backward())
    assert main(["check", *flags(model_name_or_path=base["model_name_or_path"], max_length=64)]) == 1
    printed = capsys.readouterr()
    assert "attention backend" in printed.out
    assert "the check failed" in printed.err


def test_one_ranks_long_document_does_not_change_anothers_dynamic_rope(tmp_path, base):
    keys = base | {"model_name_or_path": save_model(tmp_path / "m", "dynamic"), "max_length": 48, "learning_rate": 0}
    keys |= {"dataset": write_rows(tmp_path / "two.jsonl", labelled_rows(40, 10)), "max_steps": 3}
    on_ranks(2, run_commands, [("train", keys | {"output_dir": tmp_path / "run"}, None)])
    assert len({step["loss"] for step in read_metrics(tmp_path / "run")}) == 1
