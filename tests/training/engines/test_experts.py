"""Fused experts on each engine. With 24 experts and a few tokens, each rank leaves other experts without any."""

import pytest
from transformers import AutoModelForCausalLM

from tests.hf.models import assert_same_gradients
from tests.parallel.ranks import on_ranks
from tests.training.runs import (
    ONE_SGD_STEP,
    labelled_rows,
    one_large_batch,
    read_metrics,
    run_commands,
    save_model,
    weights_moved,
    write_rows,
)

FAMILIES = {"gpt_oss": {"num_local_experts": 24}, "deepseek_v3": {"n_routed_experts": 24}}


@pytest.mark.parametrize(
    ("family", "engines"),
    [
        ("gpt_oss", ["zero3"]),
        pytest.param("gpt_oss", ["fsdp"], marks=pytest.mark.slow),
        pytest.param("deepseek_v3", ["fsdp", "zero2", "zero3"], marks=pytest.mark.slow),
    ],
)
def test_sharded_and_tiled_experts_take_the_steps_of_one_process(tmp_path, family, engines):
    rows = labelled_rows(3, 9, 5)  # the shortest leaves tiles empty, and in the second pass one rank has no row
    base = {
        "model_name_or_path": save_model(tmp_path / "model", family, **FAMILIES[family]),
        "dataset": write_rows(tmp_path / "rows.jsonl", rows),
        "packing": False,
        "gradient_accumulation_steps": 3,
    }
    in_full, lora = base | ONE_SGD_STEP, base | ONE_SGD_STEP | {"lora_r": 2, "max_steps": 2}  # A trains from step 2
    runs = {"lora": lora}
    for engine in engines:
        runs[f"{engine} full"] = in_full | {"engine": engine, "mlp_tiles": 4, "sequence_parallel_size": 2}
        runs[f"{engine} lora tiled"] = lora | {"engine": engine, "mlp_tiles": 4, "offload_activations": True}
        runs[f"{engine} lora kept"] = lora | {"engine": engine, "kept_layers": 1}
    on_ranks(2, run_commands, [("train", keys | {"output_dir": tmp_path / name}, None) for name, keys in runs.items()])

    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "model", attn_implementation="eager")
    moved = {n: weights_moved(stock, AutoModelForCausalLM.from_pretrained(tmp_path / n / "final")) for n in runs}
    step = {name: -gradient for name, gradient in one_large_batch(stock, rows)[2].items()}
    assert all(change.any() for name, change in moved["lora"].items() if name.endswith(".experts.down_proj"))
    for name in runs:
        assert_same_gradients(moved[name], step if "full" in name else moved["lora"], tolerance=1e-4)
        assert read_metrics(tmp_path / name)[0]["loss"] == pytest.approx(read_metrics(tmp_path / "lora")[0]["loss"])
