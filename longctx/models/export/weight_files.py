"""The weight files of `final/`."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from longctx.models.export.model_files import write_json
from longctx.models.weights.stored import LazyTensor, Weights

# A whole file's weights are on the host at once, where offloading may have pinned nearly all the memory.
FILE_BYTES = 2 * 10**9


def write_weights(weights: Weights, folder: Path) -> None:
    """Write safetensors files and their index, reading the weights in their order, one file's at a time."""

    def size(tensor: Tensor | LazyTensor) -> int:
        return tensor.shape.numel() * tensor.dtype.itemsize

    # Not huggingface_hub's splitting, which changes the order.
    files: list[list[str]] = [[]]
    used = 0
    for key, tensor in weights.items():
        if files[-1] and used + size(tensor) > FILE_BYTES:
            files.append([])
            used = 0
        files[-1].append(key)
        used += size(tensor)
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(files, 1):
        name = SAFE_WEIGHTS_NAME if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        # Copies, since safetensors refuses tensors that share memory.
        tensors = {key: weights[key][...].to("cpu", memory_format=torch.contiguous_format, copy=True) for key in keys}
        save_file(tensors, folder / name, {"format": "pt"})
        weight_map |= dict.fromkeys(keys, name)
    if len(files) > 1:
        total = sum(map(size, weights.values()))
        write_json(folder / SAFE_WEIGHTS_INDEX_NAME, {"metadata": {"total_size": total}, "weight_map": weight_map})
