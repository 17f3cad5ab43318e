"""Tiny models saved as the real ones are published, and ways to look at an export."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.hf.models import TINY, random_documents
from tests.tokenizer import character_tokenizer

TEMPLATE = (
    "{% for m in messages %}<|who|>{{ m.role }}:{{ m.content }}<|over|>{% endfor %}"
    "{% if add_generation_prompt %}<|who|>assistant:{% endif %}"
)
CHAT = [{"role": "user", "content": "Ferry?"}, {"role": "assistant", "content": "Nine."}]

_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_VISION |= {"image_size": 8, "patch_size": 4}
_HYBRID = TINY | {
    "head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8,
    "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5},
}  # fmt: skip
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
WRAPPERS = {
    "qwen3_5": {"text_config": _HYBRID, "vision_config": _QWEN_VISION},
    "qwen3_5_moe": {
        "text_config": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 8}, "vision_config": _QWEN_VISION
    },
    "qwen3_vl": {"text_config": TINY | {"head_dim": 8, "rope_parameters": _MROPE}, "vision_config": _QWEN_VISION},
    "qwen3_vl_moe": {
        "text_config": TINY | _EXPERTS | {"head_dim": 8, "rope_parameters": _MROPE}, "vision_config": _QWEN_VISION
    },
    "mistral3": {
        "text_config": TINY | {"model_type": "mistral"}, "vision_config": _VISION | {"head_dim": 8},
        "tie_word_embeddings": False,
    },
    "gemma3": {"text_config": TINY | {"head_dim": 16}, "vision_config": _VISION, "mm_tokens_per_image": 4},
}  # fmt: skip


def save_wrapper(folder, family):
    """With a processor, and multi-token prediction weights that transformers does not load."""
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(WRAPPERS[family])))
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    character_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 8}')
    (folder / "video_preprocessor_config.json").write_text('{"fps": 2}')
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 3], "do_sample": true, "top_k": 20}')
    weights = stored(folder) | {"mtp.fc.weight": torch.randn(32, 64)}
    if family == "qwen3_vl_moe":  # whose experts are published as [experts, inputs, outputs]
        weights |= {key: weight.mT.contiguous() for key, weight in weights.items() if ".experts." in key}
    store(folder, weights)
    return folder


def stored(folder):
    files = sorted(folder.glob("*.safetensors"))
    assert files
    return {key: tensor.clone() for file in files for key, tensor in load_file(file).items()}


def store(folder, weights, **config):
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", **config)


def edit_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def load_published(folder, **options):
    """In the class that its config names."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, **options)


def some_tokens():
    return random_documents(40)[0][None]


def assert_gives(model, tokens, logits, tolerance=1e-4):
    with torch.no_grad():
        torch.testing.assert_close(model(input_ids=tokens).logits, logits, atol=tolerance, rtol=tolerance)


def assert_same_files(first, second):
    contents = [{path.name: path.read_bytes() for path in folder.iterdir()} for folder in (first, second)]
    assert contents[0].keys() == contents[1].keys()
    assert [name for name in contents[0] if contents[0][name] != contents[1][name]] == []
