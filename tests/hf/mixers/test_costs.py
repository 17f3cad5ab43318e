"""The MFU's count for a hybrid, against a count by hand from its published sizes."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from longctx.hf.model_info import ModelInfo
from longctx.models.flops import ModelFlops


def test_the_flops_of_a_frozen_qwen3_5_9b():
    hidden, mlp, vocabulary, lengths = 4096, 12288, 248320, np.array([100_000, 30_000, 1])
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "linear_num_value_heads": 32}
    config = AutoConfig.for_model(
        "qwen3_5_text", num_hidden_layers=32, hidden_size=hidden, intermediate_size=mlp, vocab_size=vocabulary, **heads
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config).requires_grad_(False)

    attention_layer = hidden * (2 * 4096 + 2 * 1024 + 4096)  # gated queries, keys and values, and the output
    delta_layer = hidden * (8192 + 4096 + 64 + 4096)  # q, k and v; the gate; two rates for each head; the output
    weights = 32 * 3 * hidden * mlp + 8 * attention_layer + 24 * delta_layer + hidden * vocabulary
    attention = 8 * 3 * 2 * 2 * 4096 * (lengths * (lengths + 1) / 2).sum()
    scans = 24 * 3 * 3 * 2 * 32 * 128 * 128 * lengths.sum()
    flops = ModelFlops(ModelInfo.of(model))
    assert sum(mixer.flops(lengths) for mixer in flops.mixers) == attention + scans
    assert flops(lengths) == pytest.approx(4 * weights * lengths.sum() + attention + scans, rel=1e-3)
