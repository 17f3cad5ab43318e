"""A checkpoint keeps the adapters that it has, whatever the default is today. longctx 0.1.0 wrote those in stored/.

zamba2 has adapters on layers that share a weight. qwen3_moe has them on its router, and at twice the rank on its
experts' gate_up_proj. gpt_oss_qlora has none on its experts, which it held in 16 bits.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from longctx.cli import main
from tests.hf.models import assert_same_gradients
from tests.models.published import assert_gives, stored
from tests.parallel.ranks import on_ranks
from tests.training.runs import flags, read_metrics

RUNS = ["zamba2", "qwen3_moe", "gpt_oss_qlora"]
TOKENS = torch.arange(3, 15)[None]
RESUME = ["train", "run/resolved_recipe.yaml", "--resume_from_checkpoint", "run/checkpoint-1"]


@pytest.fixture(params=RUNS)
def name(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored") / request.param, tmp_path / request.param))
    return request.param


def with_adapter(name, adapter):
    """Return the model that the run trained, as plain PEFT and bitsandbytes make it."""
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    options = {"quantization_config": settings, "device_map": "cpu"} if "qlora" in name else {}
    base = AutoModelForCausalLM.from_pretrained("model", **options)
    return PeftModel.from_pretrained(base, adapter).train()  # in eval(), bitsandbytes may round to bfloat16


def assert_exported_as_before(name, folder):
    logits = with_adapter(name, "run/adapter")(input_ids=TOKENS).logits.detach()
    assert_same_gradients(stored(folder / "adapter"), stored(Path("run/adapter")), tolerance=1e-3)
    assert_gives(with_adapter(name, folder / "adapter"), TOKENS, logits, 1e-3)
    if name == "zamba2":
        assert not (folder / "final").exists()
    else:
        assert_gives(AutoModelForCausalLM.from_pretrained(folder / "final"), TOKENS, logits, 1e-3)


def test_it_is_exported(name, capsys):
    assert main(["export", "run/checkpoint-2", "--output_dir", "out"]) == 0
    assert ("There is no final/" in capsys.readouterr().out) == (name == "zamba2")
    assert_exported_as_before(name, Path("out"))


def test_it_resumes_and_so_do_the_checkpoints_that_follow(name):
    assert main([*RESUME, "--output_dir", "resumed"]) == 0
    for key in ("loss", "grad_norm"):
        assert read_metrics(Path("resumed"))[1][key] == pytest.approx(read_metrics(Path("run"))[1][key], rel=1e-4)
    assert_exported_as_before(name, Path("resumed"))
    assert main(["export", "resumed/checkpoint-2", "--output_dir", "out"]) == 0
    assert_exported_as_before(name, Path("out"))

    longer = ["train", "run/resolved_recipe.yaml", "--max_steps", "3"]
    assert main([*longer, *flags(resume_from_checkpoint="resumed/checkpoint-2", output_dir="a")]) == 0
    assert main([*longer, *flags(resume_from_checkpoint="run/checkpoint-2", output_dir="b")]) == 0
    assert_same_gradients(stored(Path("a/adapter")), stored(Path("b/adapter")), tolerance=1e-3)


def test_it_is_evaluated(name):
    keys = flags(eval_dataset="rows.jsonl", eval_tasks="loss", max_length=16, dtype="float32", packing=False)
    assert main(["eval", *keys, *flags(model_name_or_path="run/checkpoint-2", output_dir="out")]) == 0
    rows = torch.tensor([json.loads(line)["input_ids"] for line in Path("rows.jsonl").read_text().splitlines()])
    want = with_adapter(name, "run/adapter")(input_ids=rows, labels=rows).loss.item()
    assert json.loads(Path("out/eval/checkpoint-2/results.json").read_text())["loss"] == pytest.approx(want, rel=1e-4)


def resume_each_under_fsdp(folders):
    for folder in folders:
        os.chdir(folder)
        assert main([*RESUME, *flags(output_dir="resumed", engine="fsdp", sequence_parallel_size=2)]) == 0
        torch.distributed.barrier()


@pytest.mark.slow
def test_it_resumes_on_another_engine(tmp_path, monkeypatch):
    names = ["qwen3_moe", "gpt_oss_qlora"]
    folders = [shutil.copytree(Path(__file__).with_name("stored") / name, tmp_path / name) for name in names]
    on_ranks(2, resume_each_under_fsdp, folders)
    for folder in folders:
        monkeypatch.chdir(folder)
        assert_exported_as_before(folder.name, Path("resumed"))


@pytest.mark.parametrize("name", ["qwen3_moe"], indirect=True)
def test_a_new_run_in_its_place_has_todays_adapters(name):
    before = stored(Path("run/adapter")).keys()
    assert main(["train", "run/resolved_recipe.yaml", "--overwrite_output_dir"]) == 0
    assert {key for key in before if ".mlp.gate." not in key} == stored(Path("run/adapter")).keys() != before
