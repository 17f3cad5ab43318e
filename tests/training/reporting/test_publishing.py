"""`push_to_hub`, against a stand-in on this machine."""

import threading

import huggingface_hub
import pytest
import torch
from transformers import AutoModelForCausalLM

from longctx.api import train
from longctx.config import Recipe
from longctx.errors import UserError
from longctx.training.reporting.model_card import model_card
from tests.training.reporting.hub_server import TOKEN, HubServer


@pytest.fixture
def hub(monkeypatch):
    with HubServer() as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        assert huggingface_hub.HfApi().endpoint == server.url
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def keys(keys):
    return keys | {"push_to_hub": True, "hub_model_id": "heron"}


def test_the_model_goes_to_a_private_repository_with_nothing_of_this_machine(hub, keys, tmp_path):
    result = train(**keys, lora_r=2, save_steps=1, run_name="secret")
    files = hub.files["me/heron", "main"]
    assert hub.private == {"me/heron": True}
    assert {"README.md", "loss.png", "model.safetensors", "adapter/adapter_model.safetensors"} <= files.keys()
    assert not [name for name in files if any(word in name for word in ("checkpoint", "recipe", "metrics", ".longctx"))]
    for word in (tmp_path.name, "secret", "patients", TOKEN):
        assert not [name for name, content in files.items() if word.encode() in content], word
    assert not [path for path in result.output_dir.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]

    (tmp_path / "clone/adapter").mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / "clone" / name).write_bytes(content)
    cloned, final = (
        AutoModelForCausalLM.from_pretrained(each) for each in (tmp_path / "clone", result.output_dir / "final")
    )
    torch.testing.assert_close(cloned.state_dict(), final.state_dict(), rtol=0, atol=0)
    card = huggingface_hub.ModelCard.load(tmp_path / "clone/README.md")
    assert (card.data.base_model, card.data.datasets, card.data.tags) == (None, None, ["longctx", "sft"])
    assert f"| `loss` | {result.metrics[-1]['loss']:.4f} |" in card.text


def test_a_public_repository_takes_a_model_only_when_asked_and_loses_only_the_earlier_model(hub, keys):
    hub.add("me/heron", private=False, files=["LICENSE", "adapter_config.json", "model-00001-of-00002.safetensors"])
    with pytest.raises(UserError, match="me/heron is public"):
        train(**keys)
    assert not keys["output_dir"].exists()
    train(**keys, hub_private_repo=False, hub_revision="v2")
    assert len(hub.files["me/heron", "main"]) == 3
    assert [name for name, content in hub.files["me/heron", "v2"].items() if content == b"old"] == ["LICENSE"]


def test_a_missing_login_shows_before_the_first_step(hub, keys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    with pytest.raises(UserError, match="hf auth login"):
        train(**keys)
    assert not keys["output_dir"].exists()


def test_a_failed_upload_loses_nothing(hub, keys):
    hub.takes_commits = False
    with pytest.raises(UserError, match="final, but cannot be uploaded"):
        train(**keys)
    assert (keys["output_dir"] / "final/model.safetensors").exists()
    assert not (keys["output_dir"] / "UNFINISHED").exists()


def test_the_card_names_a_base_and_data_that_are_on_the_hub():
    recipe = Recipe(model_name_or_path="a/base", objective="dpo", beta=0.3)
    card = huggingface_hub.ModelCard(
        model_card(recipe, "me/heron", "a/base", ["a/pairs"], [{"tokens": 9, "loss": 0.5}])
    )
    assert (card.data.base_model, card.data.datasets) == ("a/base", ["a/pairs"])
    assert "| `beta` | 0.3 |" in card.text
