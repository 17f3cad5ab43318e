"""Finding the matrices of a decoder that LoRA can adapt and that QLoRA can hold in 4 bits, in any family.

Every name is the stock model's, even if PEFT has wrapped the model.
"""

import re

from torch import nn
from transformers.pytorch_utils import Conv1D

from longctx.hf.model_info import ModelInfo, is_adapter_weight
from longctx.models.building import stock_name

_ROUTER = re.compile(r"\w*router\w*|gate|shared_expert_gate")  # any part of a path, in a model with experts
_READ_BY_MAMBA = ("x_proj", "dt_proj", "out_proj")


def linear_layers(info: ModelInfo) -> dict[str, nn.Module]:
    """Return the linear layers that text passes through, by path. The head is not among them."""
    text, head = info.text_modules(), info.head
    return {
        stock_name(path): module
        for path, module in info.model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module in text and not (module is head or is_adapter_weight(path))
    }


def expert_stacks(info: ModelInfo) -> dict[str, nn.Parameter]:
    """Return the weights that hold one matrix for each of a layer's experts, by name."""
    text, stacks = info.text_modules(), dict[str, nn.Parameter]()
    for path, module in info.model.named_modules():
        holds_experts = "experts" in path or hasattr(module, "num_experts")
        if module in text and holds_experts and ".vision_" not in path:  # ERNIE's layers have experts for images too
            own = module.named_parameters(stock_name(path), recurse=False)
            stacks |= {name: weight for name, weight in own if len(whole_shape(weight)) == 3}
    return stacks


def router_layers(info: ModelInfo) -> set[str]:
    """Return the paths of the linear layers that choose experts, or that weigh a shared expert."""
    if not info.experts_per_token and not any("experts" in path for path, _ in info.decoder.named_modules()):
        return set()
    return {path for path in linear_layers(info) if any(map(_ROUTER.fullmatch, path.split(".")))}


def indexer_layers(info: ModelInfo) -> set[str]:
    """Return the paths of the linear layers that select attention's keys. No gradient reaches them."""
    indexers = tuple(f"{path}." for path in info.indexers())
    return {path for path in linear_layers(info) if path.startswith(indexers)}


def bypassed_layers(info: ModelInfo) -> set[str]:
    """Return the paths of the linear layers whose weight Mamba may read without calling them, skipping any adapter.

    It always reads `dt_proj` so. It reads the others so in training, where its own CUDA kernels are installed.
    """
    mixers = {stock_name(path) for path, m in info.model.named_modules() if hasattr(m, "A_log") and hasattr(m, "D")}
    return {f"{mixer}.{name}" for mixer in mixers for name in _READ_BY_MAMBA} & linear_layers(info).keys()


def whole_shape(weight: nn.Parameter) -> tuple[int, ...]:
    """Return a weight's shape, even if ZeRO-3 has partitioned it."""
    return tuple(getattr(weight, "ds_shape", weight.shape))
