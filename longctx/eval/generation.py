"""Plain greedy decoding."""

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel


def greedy(model: PreTrainedModel, prompt: Tensor, count: int) -> Tensor | None:
    """Return exactly `count` further tokens, or None if memory runs out. The model's penalties and stops are off."""
    settings, training, ids = model.generation_config, model.training, prompt[None].to(model.device)
    model.generation_config = GenerationConfig(max_new_tokens=count, do_sample=False, use_cache=True)
    try:
        return model.eval().generate(ids, attention_mask=torch.ones_like(ids))[0, len(prompt) :].cpu()
    except torch.OutOfMemoryError:
        return None
    finally:
        model.train(training).generation_config = settings
