"""`model_revision`, against a Hub that is its own offline cache with two commits of one model."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import longctx
from longctx.cli import main
from tests.hf.models import tiny_model
from tests.models.published import assert_gives, edit_json, some_tokens, store, stored
from tests.training.runs import flags, one_large_batch, save_model, train

OLD, NEW = "1" * 40, "2" * 40
CODE = """
from transformers import LlamaForCausalLM, LlamaConfig
from .scale import SCALE

class OwnConfig(LlamaConfig):
    model_type = "own_llama"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].self_attn.scaling = SCALE
"""


@pytest.fixture
def commits(tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--a--b"
    old, new = save_model(repository / "snapshots" / OLD), repository / "snapshots" / NEW
    store(shutil.copytree(old, new), {key: -weight for key, weight in stored(old).items()})
    (new / "generation_config.json").write_text('{"eos_token_id": 9}')
    (repository / "refs").mkdir()
    for branch, commit in (("v1", OLD), ("main", NEW)):
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    return old, new


def test_every_file_comes_from_that_revision_and_the_adapter_names_it(tmp_path, data, rows, commits):
    keys = data | {"model_name_or_path": "a/b", "lora_r": 2, "gradient_accumulation_steps": 4, "save_steps": 2}
    first, _ = train(run := tmp_path / "run", model_revision="v1", **keys)
    assert first["loss"] == pytest.approx(one_large_batch(AutoModelForCausalLM.from_pretrained(commits[0]), rows)[0])
    assert json.loads((run / "final/generation_config.json").read_text())["eos_token_id"] == 2
    assert json.loads((run / "adapter/adapter_config.json").read_text())["revision"] == OLD
    assert OLD in (run / "adapter/README.md").read_text()

    logits = AutoModelForCausalLM.from_pretrained(run / "final")(tokens := some_tokens()).logits.detach()
    assert_gives(longctx.load_adapter(run / "adapter"), tokens, logits)
    for name, more in (("out", []), ("named", ["--model_name_or_path", "a/b"])):
        assert main(["export", str(run / "checkpoint-2"), "--output_dir", str(tmp_path / name), *more]) == 0
        torch.testing.assert_close(stored(tmp_path / name / "final"), stored(run / "final"))


def test_remote_code_comes_from_that_revision_too(tmp_path, data, rows, commits):
    for commit, scale in zip(commits, (0.01, 3.0), strict=True):
        (commit / "own.py").write_text(CODE)
        (commit / "scale.py").write_text(f"SCALE = {scale}\n")
        classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
        edit_json(commit / "config.json", model_type="own_llama", auto_map=classes, architectures=["OwnModel"])
    keys = data | {"model_name_or_path": "a/b", "gradient_accumulation_steps": 4, "trust_remote_code": True}
    first, _ = train(tmp_path / "run", model_revision="v1", **keys)
    stock = tiny_model()
    stock.model.layers[0].self_attn.scaling = 0.01
    assert first["loss"] == pytest.approx(one_large_batch(stock, rows)[0])
    assert (tmp_path / "run/final/scale.py").read_text() == "SCALE = 0.01\n"


def test_a_folder_has_no_revisions(tmp_path, data, llama, capsys):
    assert main(["train", *flags(model_name_or_path=llama, model_revision="v1", output_dir=tmp_path, **data)]) == 1
    assert "model_revision needs a model on the Hub" in capsys.readouterr().err
