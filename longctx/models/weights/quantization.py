"""Bases that are published in FP8, MXFP4 or bitsandbytes' 4 bits, read as the plain tensors that they stand for.

transformers can dequantize these too, but only a whole model at a time, and differently on each device and version.
"""

import functools
import importlib.util
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from longctx.errors import UserError
from longctx.models.repository import Repository
from longctx.models.weights.stored import LazyTensor, Weights

FP8, MXFP4, BNB_4BIT = "FP8", "MXFP4", "bitsandbytes 4-bit"

_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")  # the last is MLX's
_FP8_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # despite the name, both multiply
_FP8_ACTIVATION_SCALE = re.compile(r"[._](activation_scale|input_scale|[kv]_scale|kv_scale)$")
_BNB_STATE = re.compile(r"(.+)\.((?:nested_)?(?:absmax|quant_map)|quant_state\.bitsandbytes__\w+)")


@dataclass(frozen=True)
class Quantization:
    method: str
    settings: dict[str, Any]  # as in config.json

    def refuse_if_unsupported(self, model: str) -> None:
        if self.method not in (FP8, MXFP4, BNB_4BIT):
            raise UserError(
                f"{model} is quantized with {self.method}, which longctx cannot train; it takes plain weights, "
                f"or {FP8}, {MXFP4} or {BNB_4BIT} ones. Start from the model that this one was made from"
            )


def take_quantization(config: PreTrainedConfig, repository: Repository) -> Quantization | None:
    """Remove the quantization settings from a config, which then describes the plain model, and return them."""
    found = [vars(part).pop(key, None) for part in (config, config.get_text_config()) for key in _CONFIG_KEYS]
    if (settings := next((one for one in found if one and isinstance(one, dict)), None)) is None:
        return Quantization("modelopt", {}) if repository.file("hf_quant_config.json") else None
    method = str(settings.get("quant_method") or "").lower()
    if method in ("bitsandbytes", "") and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        method = BNB_4BIT if settings.get("load_in_4bit") else "bitsandbytes 8-bit"
    elif method == "fp8" and settings.get("expert_dtype") == "fp4":
        method = "FP8 and experts in FP4"
    elif not method:
        method = "MLX" if "group_size" in settings else "a method that its config does not name"
    return Quantization({"fp8": FP8, "mxfp4": MXFP4}.get(method, method), settings)


def dequantized(stored: dict[str, Tensor], quantization: Quantization | None, dtype: torch.dtype) -> Weights:
    """Return a checkpoint's tensors with each quantized one, and its scales, replaced by its values in `dtype`."""
    weights: Weights = dict(stored)
    method = quantization and quantization.method
    if quantization and method == FP8:
        _replace_fp8(weights, stored, quantization.settings.get("weight_block_size"), dtype)
    elif method == MXFP4:
        _replace_mxfp4(weights, stored, dtype)
    elif method == BNB_4BIT:
        _replace_bnb(weights, stored, dtype)
    for key, tensor in weights.items():
        if _is_float8(tensor.dtype) or (key.endswith("weight") and not tensor.dtype.is_floating_point):
            raise UserError(
                f"the model's {key} is quantized to {tensor.dtype}, but its config.json and files do not say how"
            )
    return weights


def four_bit_states(stored: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Return what bitsandbytes has stored beside each 4-bit weight, by that weight's key."""
    states: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in stored.items():
        if match := _BNB_STATE.fullmatch(key):
            states[match[1]][match[2]] = tensor
    return dict(states)


def require_bitsandbytes(reason: str) -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError(f"{reason} needs bitsandbytes: pip install bitsandbytes")


def work_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def _replace_fp8(weights: Weights, stored: dict[str, Tensor], block: list[int] | None, dtype: torch.dtype) -> None:
    for key, codes in stored.items():
        scale_keys = [*(key + suffix for suffix in _FP8_SCALE_SUFFIXES), key.removesuffix("weight") + "scale"]
        if _FP8_ACTIVATION_SCALE.search(key):  # only for running the products in FP8
            del weights[key]
        elif _is_float8(codes.dtype) and (scale_key := next((one for one in scale_keys if one in stored), None)):
            del weights[scale_key]
            values = functools.partial(_fp8_values, key, codes, stored[scale_key], block, dtype)
            weights[key] = LazyTensor(codes.shape, dtype, values)


def _fp8_values(key: str, codes: Tensor, scales: Tensor, block: list[int] | None, dtype: torch.dtype) -> Tensor:
    """Multiply each block of the last two dimensions by its scale. A block may be a row, or the whole matrix."""
    device = work_device()
    scales = scales.to(device)
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()  # bare exponents
    scales = scales.reshape(*scales.shape, *[1] * (codes.ndim - scales.ndim))
    for dim, stated in zip((-2, -1), block or (None, None), strict=True):
        size, count = codes.shape[dim], scales.shape[dim]
        if stated and -(-size // stated) == count:  # the last block may be short
            scales = scales.repeat_interleave(stated, dim).narrow(dim, 0, size)
        elif size % count == 0:
            scales = scales.repeat_interleave(size // count, dim)
        else:
            raise UserError(f"the FP8 scales of {key} do not fit its shape, {list(codes.shape)}")
    return codes.to(device).float().mul_(scales).to(dtype)


def _replace_mxfp4(weights: Weights, stored: dict[str, Tensor], dtype: torch.dtype) -> None:
    for key in [key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")]:
        if f"{key}_scales" not in stored:
            raise UserError(f"the model's {key} is in {MXFP4}, but its scales are missing")
        blocks, scales = stored[f"{key}_blocks"], stored[f"{key}_scales"]
        del weights[f"{key}_blocks"], weights[f"{key}_scales"]
        experts, outputs, groups, pairs = blocks.shape
        values = functools.partial(_mxfp4_values, blocks, scales, dtype)
        weights[key] = LazyTensor(torch.Size([experts, 2 * groups * pairs, outputs]), dtype, values)


def _mxfp4_values(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return convert_moe_packed_tensors(blocks.to(work_device()), scales.to(work_device()), dtype=dtype)


def _replace_bnb(weights: Weights, stored: dict[str, Tensor], dtype: torch.dtype) -> None:
    require_bitsandbytes(f"a {BNB_4BIT} model")
    for key, state in four_bit_states(stored).items():
        for part in state:
            del weights[f"{key}.{part}"]
        packed = next(tensor for part, tensor in state.items() if part.startswith("quant_state"))
        shape = json.loads(packed.numpy().tobytes())["shape"]
        weights[key] = LazyTensor(torch.Size(shape), dtype, functools.partial(_bnb_values, stored[key], state, dtype))


def _bnb_values(codes: Tensor, state: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    device = work_device()
    return dequantize_4bit(codes.to(device), QuantState.from_dict(dict(state), device)).to(dtype)
