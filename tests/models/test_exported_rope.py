"""Every kind of scaling trains, and `final/` gives the trained model's logits to new readers and to old ones."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.training.runs import labelled_rows, logits_after_training, save_model, train, write_rows

KINDS = ["linear", "dynamic", "yarn", "llama3", "longrope"]
CASES = [
    *((family, {"rope_type": kind}) for family in ("llama", "gemma3") for kind in KINDS),
    ("llama", {"rope_theta": 5e5}),
    ("qwen2", {"rope_type": "yarn", "rope_theta": 5e5, "lora_r": 2}),
    ("phi3", {"rope_type": "longrope"}),
    ("gemma3_multimodal", {"rope_type": "linear", "rope_theta": 5e5, "lora_r": 2}),
    ("gpt_neox", {"rope_type": "linear", "rope_theta": 5e5}),
]


@pytest.mark.parametrize(("family", "keys"), CASES)
def test_final_gives_the_trained_logits_with_and_without_rope_parameters(tmp_path, monkeypatch, family, keys):
    rows = labelled_rows(64, 10, 40)
    tokens = torch.tensor([rows[0]["input_ids"]])
    trained = logits_after_training(monkeypatch, tokens)
    model = save_model(tmp_path / "model", family, max_position_embeddings=16)
    data = write_rows(tmp_path / "d.jsonl", rows)
    metrics = train(tmp_path / "run", model_name_or_path=model, dataset=data, learning_rate=1e-2, max_steps=4, **keys)
    assert sum(step["loss"] for step in metrics[2:]) < sum(step["loss"] for step in metrics[:2])

    final = tmp_path / "run/final"
    new_reader = AutoModelForCausalLM.from_pretrained(final)
    saved = json.loads((final / "config.json").read_text())
    text = saved.get("text_config", saved)
    del text["rope_parameters"]
    (final / "config.json").write_text(json.dumps(saved))
    for reader in (new_reader, AutoModelForCausalLM.from_pretrained(final)):
        torch.testing.assert_close(reader(tokens).logits, trained[0], atol=1e-4, rtol=1e-4)
    assert text["rope_theta"] == keys.get("rope_theta", 1e6 if family == "gemma3" else 1e4)
    assert (text["rope_scaling"] or {}).get("type") == keys.get("rope_type")


def length_in_vllm(saved):
    """What `_get_and_verify_max_len` of vLLM 0.36 makes of a config.json."""
    text = saved.get("text_config", saved)
    rope = text["rope_parameters"].get("full_attention", text["rope_parameters"])
    multiplies = rope["rope_type"] in ("linear", "dynamic") and "gemma3" not in saved["model_type"]
    return text["max_position_embeddings"] * (rope["factor"] if multiplies else 1)


@pytest.mark.parametrize(("family", "kind"), [*(("llama", kind) for kind in KINDS), ("gemma3", "linear")])
def test_vllm_and_a_later_run_both_find_the_trained_context(tmp_path, data, capsys, family, kind):
    model = save_model(tmp_path / "model", family, max_position_embeddings=16)
    for name, keys, context in (("a", {"rope_type": kind}, 64), ("b", {}, 64), ("c", {"rope_factor": 8}, 128)):
        train(tmp_path / name, model_name_or_path=model, **data, **keys)
        model = tmp_path / name / "final"
        assert length_in_vllm(json.loads((model / "config.json").read_text())) == context
        said = f"RoPE: {kind}, factor {context // 16} from 16 tokens, theta [0-9,]+; the context is {context} tokens"
        assert re.search(said, capsys.readouterr().out)
