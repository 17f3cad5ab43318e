"""Packed hybrids on each engine, against the stock model in one process on each document alone."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from longctx.hf.mixers.finding import find_mixers
from longctx.hf.model_info import ModelInfo
from longctx.models.shrink import shrink_config
from tests.hf.families import ALL_FAMILIES, tiny_family
from tests.hf.models import assert_same_gradients
from tests.parallel.ranks import on_ranks
from tests.tokenizer import character_tokenizer
from tests.training.runs import (
    ONE_SGD_STEP,
    labelled_rows,
    one_large_batch,
    read_metrics,
    run_commands,
    weights_moved,
    write_rows,
)


def saved(folder, family, **changes):
    tiny_family(family, **changes).save_pretrained(folder / family)
    character_tokenizer().save_pretrained(folder / family)
    return folder / family


@pytest.mark.parametrize(
    "engine", ["fsdp", "zero3", *(pytest.param(e, marks=pytest.mark.slow) for e in ("ddp", "zero2"))]
)
def test_a_step_is_that_of_one_process(tmp_path, engine):
    """Zaya's mixer runs once for each batch of documents, and the ranks have different numbers of those."""
    rows = labelled_rows(40, 23, 3, 9, 2, 33)
    keys = ONE_SGD_STEP | {"dataset": write_rows(tmp_path / "d.jsonl", rows), "engine": engine}
    keys |= {"gradient_accumulation_steps": 2, "offload_activations": True}
    cases = [("qwen3_5_text", 2), ("zaya", 1), ("mamba2", 1 if engine == "fsdp" else 2)]
    runs = [
        keys | {"model_name_or_path": saved(tmp_path, family), "sequence_parallel_size": size}
        | {"output_dir": tmp_path / f"{family}-run"}
        for family, size in cases
    ]  # fmt: skip
    on_ranks(2, run_commands, [("check", runs[0], None), *(("train", run, None) for run in runs)])
    for run in runs:
        stock = AutoModelForCausalLM.from_pretrained(run["model_name_or_path"], use_cache=False)
        loss, _, gradients = one_large_batch(stock, rows)
        moved = weights_moved(stock, AutoModelForCausalLM.from_pretrained(run["output_dir"] / "final"))
        assert read_metrics(run["output_dir"])[0]["loss"] == pytest.approx(loss, rel=1e-5)
        assert_same_gradients({name: -moved[name] for name in gradients}, gradients, tolerance=1e-3)


PUBLISHED = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "granitemoehybrid": {"layer_types": (["linear_attention"] * 7 + ["full_attention"]) * 4},
    "lfm2": {"full_attn_idxs": [2, 5, 8]},
} | {
    family: {}
    for family in (
        "falcon_h1", "jamba", "kimi_linear", "minimax", "nemotron_h", "olmo_hybrid", "qwen3_5_text", "qwen3_next",
        "recurrent_gemma", "zamba", "zamba2", "zaya", "mamba", "mamba2", "xlstm",
    )
}  # fmt: skip


@pytest.mark.parametrize("family", sorted(PUBLISHED.keys() & set(ALL_FAMILIES)))
def test_the_checks_small_model_has_every_kind_of_layer_and_runs(family):
    def kinds(model):
        return {tuple(mixer.name for mixer in mixers) for mixers in find_mixers(ModelInfo.of(model)).by_layer}

    config = AutoConfig.for_model(family, **PUBLISHED[family])
    with torch.device("meta"):
        whole, small = (AutoModelForCausalLM.from_config(one) for one in (config, shrink_config(config)))
        assert kinds(small) == kinds(whole)
        assert small.num_parameters() < 6e8
        mixer = next(iter(find_mixers(ModelInfo.of(small)).recurrent))
        if hasattr(mixer, "conv1d"):  # the sizes of its heads must still agree with each other
            assert mixer(torch.empty(1, 2, small.config.hidden_size)).shape == (1, 2, small.config.hidden_size)


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "ring"), [(2, 1), (3, 3), (4, 2)])
def test_check_passes_on_ranks_that_share_a_gpu(tmp_path, ranks, ring):
    AutoConfig.for_model("qwen3_5_text", num_attention_heads=16, num_key_value_heads=4).save_pretrained(tmp_path)
    keys = {"model_name_or_path": tmp_path, "random_init": True, "dtype": "bfloat16", "max_length": 1024}
    on_ranks(
        ranks, run_commands, [("check", keys | {"sequence_parallel_size": ranks, "ring_size": ring}, None)], gpu=True
    )
