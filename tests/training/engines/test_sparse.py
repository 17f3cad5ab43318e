"""Chunked and indexed attention in `longctx train` and `longctx check`, on each engine."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from longctx.hf.mixers.finding import find_mixers
from longctx.hf.model_info import ModelInfo
from longctx.models.shrink import shrink_config
from tests.hf.families import HAS_TOP_K_HELPERS
from tests.hf.mixers.test_sparse import build, needs_helpers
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


def saved(folder, name):
    build(name).save_pretrained(folder / name)
    character_tokenizer().save_pretrained(folder / name)
    return folder / name


@needs_helpers
@pytest.mark.parametrize(
    "engine", ["ddp", *(pytest.param(e, marks=pytest.mark.slow) for e in ("fsdp", "zero2", "zero3"))]
)
def test_a_step_is_that_of_one_process_and_leaves_the_indexer_alone(tmp_path, engine):
    rows = labelled_rows(40, 23, 3, 9, 2, 33)
    keys = ONE_SGD_STEP | {"dataset": write_rows(tmp_path / "d.jsonl", rows), "engine": engine}
    keys |= {"gradient_accumulation_steps": 2, "offload_activations": True}
    runs = [
        keys | {"model_name_or_path": saved(tmp_path, name), "sequence_parallel_size": size}
        | {"output_dir": tmp_path / f"{name}-run"}
        for name, size in [("qwen4", 2), ("glm_shared", 1), ("llama4", 2)]
    ]  # fmt: skip
    checks = [("check", run | {"lora_r": 2}, None) for run in runs]
    on_ranks(2, run_commands, [*checks, *(("train", run, None) for run in runs)])
    for run in runs:
        stock = AutoModelForCausalLM.from_pretrained(run["model_name_or_path"], use_cache=False)
        loss, _, gradients = one_large_batch(stock, rows)
        moved = weights_moved(stock, AutoModelForCausalLM.from_pretrained(run["output_dir"] / "final"))
        assert read_metrics(run["output_dir"])[0]["loss"] == pytest.approx(loss, rel=1e-5)
        gradients = {name: gradient for name, gradient in gradients.items() if gradient is not None}
        assert_same_gradients({name: -moved[name] for name in gradients}, gradients, tolerance=1e-3)
        assert not any(moved[name].any() for name in moved if ".indexer." in name)


PUBLISHED = {"llama4_text": {}} | {
    "qwen4_text": {},
    "qwen4_moe_text": {"ple_layer_ids": [2], "eos_token_id": 248044},
    "glm_moe_dsa": {"index_topk_freq": 4},
    **{family: {} for family in ("deepseek_v32", "axk2", "hy_v4", "dots3_note_text")},
}


@pytest.mark.parametrize("family", PUBLISHED if HAS_TOP_K_HELPERS else ["llama4_text"])
def test_the_checks_small_model_has_every_kind_of_mixer_and_must_choose_among_its_keys(family):
    def names(model):
        return {mixer.name for mixer in find_mixers(ModelInfo.of(model)).all}

    config = AutoConfig.for_model(family, **PUBLISHED[family])
    with torch.device("meta"):
        whole, small = (AutoModelForCausalLM.from_config(one) for one in (config, shrink_config(config)))
    assert names(small) == names(whole)
    assert small.num_parameters() < 6e8
    assert 0 < max(shape.chunk or shape.index_budget for shape in ModelInfo.of(small).shapes) <= 512
    if family == "llama4_text":
        assert [layer.self_attn.use_rope for layer in small.model.layers] == [1, 0]


@pytest.mark.gpu
@needs_helpers
@pytest.mark.parametrize("ranks", [1, 4])
def test_check_passes_in_bfloat16_on_a_gpu(tmp_path, ranks):
    AutoConfig.for_model("qwen4_text").save_pretrained(tmp_path)
    keys = {"model_name_or_path": tmp_path, "random_init": True, "dtype": "bfloat16", "max_length": 1024}
    on_ranks(ranks, run_commands, [("check", keys | {"sequence_parallel_size": ranks}, None)], gpu=True)
