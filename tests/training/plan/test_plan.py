"""The plan: its figures against real allocations, its choices, and its refusals."""

import dataclasses
import json
import random
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig

from longctx.cli import main
from longctx.config import Recipe
from longctx.errors import UserError
from longctx.memory import capacity, offload
from longctx.memory.capacity import GIB
from longctx.memory.layer_plan import TILES, Costs, LayerPlan, PlanOverrides, choose
from longctx.models.loading import dry_run, load_model
from longctx.models.spec import ModelSpec, describe_model
from longctx.recipe_files import shipped_recipes
from longctx.training.optimizer import build_optimizer, create_moments
from longctx.training.plan.fit import fit
from longctx.training.plan.hardware import Hardware
from longctx.training.plan.training import TrainingPlan
from tests.hf.models import tiny_config, tiny_model
from tests.training.plan.allocations import Allocations, as_on_an_h100
from tests.training.runs import flags

HOST_GIB = 125.8  # that a machine of 128 GiB has
LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
LLAMA_8B = LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 32}
GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
QWEN3_30B = {
    "model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "max_position_embeddings": 40960,
}  # fmt: skip
QWEN3_5_35B = {"model_type": "qwen3_5_moe", "text_config": {"max_position_embeddings": 262144}}
SHAPES = {
    "gpt-oss": GPT_OSS_20B, "qwen3-30b": QWEN3_30B, "qwen3.5-35b": QWEN3_5_35B,
    "qwen4": {"model_type": "qwen4"},
    "qwen3.5-9b": {"model_type": "qwen3_5", "text_config": {"max_position_embeddings": 262144}},
    "gemma-4": {
        "model_type": "gemma4_unified_text", "hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48,
        "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 1, "attention_k_eq_v": True,
    },
    "70b": LLAMA | {
        "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80,
    },
    "qwen3": LLAMA_8B | {
        "model_type": "qwen3", "vocab_size": 151936, "intermediate_size": 12288, "num_hidden_layers": 36,
        "max_position_embeddings": 32768,
    },
    "llama": LLAMA_8B,
    "quickstart": {
        "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
        "num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 30, "max_position_embeddings": 8192,
    },
}  # fmt: skip


@pytest.fixture
def run(tmp_path, capsys):
    """A command on a model of which there is only the config."""

    def run(*words, shape=LLAMA_8B, **keys):
        (tmp_path / "config.json").write_text(json.dumps(shape))
        keys = {"model_name_or_path": tmp_path, "gpu_memory_gib": 79.1, "host_memory_gib": 128} | keys
        status = main([*words, *flags(**keys)])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_fits_the_hardware_that_it_names(run, name):
    summary = shipped_recipes()[name].read_text().splitlines()[0]
    gpu, host = (
        (23.5, 64) if "24 GB" in summary or "quickstart" in name else (79.1, 1024 if "eight" in summary else HOST_GIB)
    )
    shape = next(shape for word, shape in SHAPES.items() if word in name)
    if shape["model_type"] not in CONFIG_MAPPING:
        pytest.skip("not in this transformers")
    status, printed = run("plan", name, shape=shape, gpu_memory_gib=gpu, host_memory_gib=host)
    assert status == 0, printed
    assert "attend twice" not in printed


def peaks(printed):
    return tuple(map(float, re.search(r"peak +(\S+) +(\S+)", printed).groups()))


def speed(printed):
    return int(re.search(r"([\d,]+) tokens/s", printed)[1].replace(",", ""))


def measured(file):
    return map(json.loads, (Path(__file__).parents[3] / f"docs/data/{file}.jsonl").read_text().splitlines())


@pytest.mark.parametrize(("file", "keys"), [("memory", {"kept_layers": 0}), ("train", {})])
def test_the_peaks_and_speeds_measured_on_an_h100(run, file, keys):
    stacks = {"longctx": {"lora_r": 16}, "full": {"optim": "adamw_torch_8bit"}}
    keys = keys | {"shape": LLAMA_8B | {"max_position_embeddings": 262144}, "gpu_memory_gib": 78.6}  # that are free
    keys |= {"save_final": False}  # as in the benchmark
    for row in (row for row in measured(file) if row["stack"] in stacks):
        _, printed = run("plan", max_length=row["tokens"], **stacks[row["stack"]], **keys)
        assert peaks(printed) == pytest.approx((row["peak_gib"], row["host_activations_gib"]), rel=0.05)
        if row.get("tokens_per_second"):
            assert speed(printed) == pytest.approx(row["tokens_per_second"], rel=0.05)


@pytest.mark.parametrize(
    ("model", "shape"), [("Qwen3-30B-A3B", QWEN3_30B), ("GPT-OSS-20B", GPT_OSS_20B), ("Qwen3.5-35B-A3B", QWEN3_5_35B)]
)
def test_the_peaks_and_speeds_of_moes_measured_on_an_h100(run, model, shape):
    row = next(row for row in measured("plan") if row["model"] == model)
    keys = {key: row[key] for key in ("lora_r", "lora_expert_r") if key in row}
    _, printed = run("plan", shape=shape, max_length=row["tokens"], gpu_memory_gib=78.6, **keys)
    assert peaks(printed)[0] == pytest.approx(row["peak_gib"], rel=0.05)
    assert speed(printed) == pytest.approx(row["tokens_per_second"], rel=0.2)


@pytest.mark.parametrize(("tiles", "measured_ms"), [(1, 217), (2, 234), (4, 275), (8, 435)])
def test_the_time_of_many_experts_in_tiles(run, tiles, measured_ms):
    """Four layers of Qwen3.5-35B-A3B were measured on an H100."""
    shape = {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 4, "vocab_size": 24832}
    keys = {"max_length": 32768, "lora_r": 16, "mlp_tiles": tiles}
    _, printed = run("plan", shape=shape, **keys)
    assert 1e3 * 32768 / speed(printed) == pytest.approx(measured_ms, rel=0.15)


def test_gpt_oss_fits_512k_tokens_on_one_gpu(run):
    keys = {"max_length": 2**19, "rope_factor": 128, "lora_r": 16, "load_in_4bit": True, "host_memory_gib": HOST_GIB}
    status, printed = run("plan", shape=GPT_OSS_20B, **keys)
    assert status == 0, printed


def test_the_peak_of_a_shallow_model_is_in_the_step_of_8_bit_adamw(run):
    shape = LLAMA_8B | {"num_hidden_layers": 1}
    _, printed = run("plan", shape=shape, max_length=8192, optim="adamw_torch_8bit")
    assert peaks(printed)[0] == pytest.approx(11.12, rel=0.02)  # measured on an H100


EXPERTS = {"moe_intermediate_size": 128, "num_experts": 16, "num_experts_per_tok": 4}


INDEXED = {"layer_types": ["indexed_attention"] * 4, "intermediate_size": 1536, "num_attention_heads": 4}
INDEXED |= {"hc_lowrank": 40, "indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 256}
STREAM_PLANS = [{}, {"offload_activations": True, "mlp_tiles": 8}, {"kept_layers": 2}]
needs_qwen4 = pytest.mark.skipif("qwen4_text" not in CONFIG_MAPPING, reason="not in this transformers")


@needs_qwen4
def test_the_peaks_and_speed_of_qwen4_measured_on_an_h100(run):
    row = next(row for row in measured("recipes") if (row["model"], row["case"]) == ("qwen4", "sft"))
    shape = {"model_type": "qwen4_text", "max_position_embeddings": 2**18}
    _, printed = run("plan", shape=shape, max_length=2**17, lora_r=16, gpu_memory_gib=78.6, save_final=False)
    assert peaks(printed) == pytest.approx((row["peak_gib"], row["host_activations_gib"]), rel=0.05)
    assert speed(printed) == pytest.approx(row["tokens_per_second"], rel=0.15)


@pytest.mark.parametrize(
    ("family", "keys", "shape"),
    [
        ("llama", {"lora_r": 2, "kept_layers": 2}, {}),
        ("llama", {"offload_activations": True, "optim": "adamw_torch_8bit", "gradient_accumulation_steps": 2}, {}),
        ("qwen3", {"recomputed_layers": 3, "mlp_tiles": 8}, {"num_attention_heads": 4}),
        ("gemma3", {"lora_r": 2, "kept_layers": 1}, {"layer_types": ["full_attention"] * 4}),
        (
            "gpt2",
            {"lora_r": 2},
            {"attn_pdrop": 0.0, "n_inner": 1024, "intermediate_size": 1024, "num_key_value_heads": 2},
        ),
        ("qwen3_moe", {"lora_r": 2}, EXPERTS),
        ("qwen3_moe", {"lora_r": 2, "mlp_tiles": 8, "load_in_4bit": True}, EXPERTS),
        ("qwen3_moe", {"lora_r": 2, "lora_dropout": 0.1}, EXPERTS),
        ("qwen3_moe", {}, EXPERTS),
        ("llama", {"lora_r": 2, "kept_layers": 4, "load_in_4bit": True}, {}),
        ("llama", {"lora_r": 2, "lora_dropout": 0.1}, {}),
        ("llama", {"lora_r": 2, "use_dora": True}, {}),
        *(pytest.param("qwen4_text", {"lora_r": 2} | keys, INDEXED, marks=needs_qwen4) for keys in STREAM_PLANS),
    ],
)
def test_the_peak_is_that_of_a_steps_allocations(tmp_path, family, keys, shape):
    pytest.importorskip("triton")
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"head_dim": 128, "num_hidden_layers": 4, "vocab_size": 2048, "max_position_embeddings": 4096}
    tiny_model(family, **sizes | shape).save_pretrained(tmp_path)
    keys = {"dtype": "bfloat16", "engine": "ddp", "max_length": 4096, "kept_layers": 0} | keys
    recipe, spec = describe_model(Recipe(model_name_or_path=str(tmp_path), **keys))
    plan = fit(recipe, dry_run(recipe, spec), Hardware.of(recipe))

    model = load_model(recipe, spec, torch.device("cpu"), plan.layers)
    tokens, allocations = torch.ones(1, 4096).long(), Allocations()
    optimizer = build_optimizer(model, recipe)
    for weight in (p for p in model.parameters() if p.requires_grad and p not in optimizer.state):
        create_moments(optimizer, weight, 1)
    moments = [getattr(t, "codes", t) for state in optimizer.state.values() for t in state.values()]
    allocations.add([*model.parameters(), *moments])
    with as_on_an_h100(), allocations:
        for _ in range(recipe.gradient_accumulation_steps):
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
    assert plan.gpu_peak == pytest.approx(allocations.peak, rel=0.1)


@pytest.mark.parametrize("tokens", [2, 64, 101])
def test_the_host_peak_is_that_of_the_pages_pinned(monkeypatch, tokens):
    monkeypatch.setattr(offload, "PAGE_BYTES", 1024)
    pool = offload.HostPool(torch.device("cpu"))
    monkeypatch.setattr(offload, "host_pool", lambda _: pool)
    recipe = Recipe(model_name_or_path="tiny", random_init=True, dtype="float32", engine="ddp", max_length=tokens)
    recipe = dataclasses.replace(recipe, offload_activations=True, save_final=False)
    model, row = load_model(recipe, ModelSpec(tiny_config()), torch.device("cpu")), torch.ones(1, tokens).long()
    for _ in range(2):
        model(input_ids=row, labels=row).loss.backward()
    assert fit(recipe, model, Hardware.of(recipe)).host_peak == pool.total_bytes


def test_a_choice_fits_whenever_any_would_and_more_memory_is_never_slower():
    for rng in map(random.Random, range(40)):
        costs, host = Costs(6, *(rng.uniform(1, 9) for _ in range(7)), 2, rng.random()), rng.uniform(0, 50)
        costs = dataclasses.replace(costs, tiles_cost_time=rng.random() < 0.5)
        every = [LayerPlan(0, o, r, t) for o in range(7) for r in range(7) for t in (1, *TILES)]
        least = min(costs.on_gpu(plan) for plan in every if costs.on_host(plan) <= host)
        plans = [choose(costs, least * share, host, PlanOverrides()) for share in (1, 1.1, 1.3, 2, 4, 99)]
        for plan, share in zip(plans, (1, 1.1, 1.3, 2, 4, 99), strict=True):
            assert costs.on_gpu(plan) <= least * share
            assert costs.on_host(plan) <= host
        slowness = [(plan.recomputed, -plan.kept) for plan in plans]
        assert slowness == sorted(slowness, reverse=True)
        assert plans[-1] == LayerPlan(kept=6)
        assert choose(costs, least, host, PlanOverrides(1, False, 2, 3)) == LayerPlan(1, 0, 2, 3)


@pytest.mark.parametrize(("room", "tiles"), [(130, 1), (80, 2), (50, 4), (30, 4)])
def test_no_more_tiles_than_fit_or_than_lower_the_peak(room, tiles):
    costs = Costs(
        4, input=1, attention=1, rest=90, in_attention=25, around_mlp=5, in_mlp=80, loss=0, tiles_cost_time=True
    )
    assert choose(costs, room, 99, PlanOverrides(recomputed=0)).mlp_tiles == tiles


@pytest.mark.parametrize(
    ("keys", "cause", "remedy"),
    [
        ({}, "on each GPU", "--optim adamw_torch_8bit"),
        ({"engine": "zero3", "offload_optimizer": True}, "on the host", "--optim adamw_torch_8bit"),
        pytest.param(
            {"lora_r": 8, "gpu_memory_gib": 20, "max_length": 65536},
            "GPU",
            "--load_in_4bit true",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"shape": QWEN3_30B, "lora_r": 16, "gpu_memory_gib": 22, "max_length": 16384},
            "GPU",
            "--load_in_4bit true --lora_expert_r",
            marks=pytest.mark.slow,
        ),
        pytest.param({"lora_r": 8, "kept_layers": 20}, "GPU", "--kept_layers null", marks=pytest.mark.slow),
    ],
)
def test_a_refusal_names_settings_that_fit(run, keys, cause, remedy):
    keys = {"max_length": 131072} | keys
    status, printed = run("plan", **keys)
    assert status == 1
    assert cause in printed
    assert remedy in printed
    for words in printed.split("would fit: ")[1].split(";"):
        names, values = words.replace("--", "").split()[::2], words.split()[1::2]
        assert run("plan", **keys | dict(zip(names, values, strict=True)))[0] == 0


def test_the_longest_context_fits_and_the_next_does_not(run):
    keys = {"lora_r": 8, "gpu_memory_gib": 40, "host_memory_gib": 32, "rope_theta": 1e7}
    longest = int(re.search(r"fits is (\S+) tokens", run("plan", **keys)[1])[1].replace(",", ""))
    assert [run("plan", max_length=length, **keys)[0] for length in (longest, longest + 1024)] == [0, 1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a machine with a GPU plans for its own host")
def test_the_longest_context_says_when_it_assumes_an_unlimited_host(run):
    assert "given enough host memory" in run("plan", lora_r=8, host_memory_gib="null")[1]


def test_training_plans_for_what_the_fullest_gpu_has_free(monkeypatch):
    recipe = Recipe(model_name_or_path="tiny", engine="ddp", dtype="bfloat16", lora_r=16, max_length=32768)
    config = AutoConfig.for_model(**LLAMA_8B)
    model, total = dry_run(recipe, ModelSpec(config)), 80 * GIB
    wanted = {
        gib: fit(recipe, model, Hardware.of(dataclasses.replace(recipe, gpu_memory_gib=gib))).layers
        for gib in (80, 60, 36)
    }
    assert wanted[80].kept > wanted[60].kept > 0 < wanted[36].offloaded

    def agreed(free, free_elsewhere, host=128):
        answers = {
            "is_available": True,
            "get_device_properties": SimpleNamespace(name="H100", total_memory=total),
            "mem_get_info": (free * GIB, total),
            "memory_reserved": 0,
            "get_per_process_memory_fraction": 1.0,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=answer))
        monkeypatch.setattr("longctx.training.plan.training.host_memory", lambda: host * GIB)
        world = mock.Mock(device=torch.device("cuda", 0))
        world.gather = lambda own: [own, own._replace(gpu_bytes=free_elsewhere * GIB)]
        return TrainingPlan(dataclasses.replace(recipe, host_memory_gib=128), config, model).for_all_ranks(world)

    assert [agreed(80, 80), agreed(60, 80), agreed(80, 36)] == list(wanted.values())
    on_a_smaller_host = fit(recipe, model, Hardware.of(recipe)._replace(gpu_bytes=36 * GIB, host_bytes=8 * GIB))
    assert agreed(36, 36, host=8) == on_a_smaller_host.layers != wanted[36]


def test_training_is_refused_before_any_weight_or_row_is_read(run, tmp_path):
    (tmp_path / "rows.jsonl").write_text("not even JSON")
    status, printed = run("train", dataset=tmp_path / "rows.jsonl", output_dir=tmp_path / "run", dtype="bfloat16")
    assert status == 1
    assert "does not fit" in printed


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"kept_layers": 30, "recomputed_layers": 3}, "32 layers"),
        ({"mlp_tiles": 2, "shape": {"model_type": "gpt2"}, "max_length": 1024}, "mlp_tiles needs"),
        ({"optim": "adamw_torch_8bit", "engine": "fsdp"}, "needs engine ddp"),
        ({"load_in_4bit": True}, "needs lora_r"),
        ({"sequence_parallel_size": 3, "num_processes": 4}, "must divide"),
    ],
)
def test_bad_keys_are_named(run, keys, named):
    status, printed = run("plan", **keys)
    assert status == 1
    assert named in printed


def test_the_pinned_pool_keeps_to_its_share_of_a_containers_limit(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in {
        "own": "0::/job/step\n",
        "job/step/memory.max": "max\n",
        "job/memory.max": f"{GIB // 4}\n",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(capacity, "CGROUPS", tmp_path)
    monkeypatch.setattr(capacity, "OWN_CGROUP", tmp_path / "own")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    pool = offload.HostPool(torch.device("cpu"))
    for _ in range(3):
        pool.take_page()
    with pytest.raises(UserError, match="host memory"):
        pool.take_page()
