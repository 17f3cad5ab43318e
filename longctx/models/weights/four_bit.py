"""QLoRA: holding a model's frozen linear layers and experts in 4 bits.

Each module keeps its class, and each weight its name. That parameter holds the flat codes, which an engine shards as it
does any frozen weight. For the length of a call, hooks put the dequantized values in its place, so that the module and
its adapters run as they do on a plain model. Fused experts need no hooks: they call their `weight_sources` instead.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from longctx._compat.torch import parameter_slots
from longctx._compat.transformers import is_skipped
from longctx.config import Recipe
from longctx.errors import UserError
from longctx.hf.layers.experts import is_fused_experts
from longctx.hf.model_info import ModelInfo
from longctx.models.building import stock_name
from longctx.models.projections import bypassed_layers, expert_stacks, indexer_layers, linear_layers, router_layers
from longctx.models.spec import ModelSpec, holds_four_bits, module_names, torch_dtype
from longctx.models.weights.base import BaseWeights, open_base
from longctx.models.weights.nf4 import BLOCK, CODES_DTYPE, FourBitFormat
from longctx.models.weights.quantization import BNB_4BIT, four_bit_states, work_device
from longctx.models.weights.stored import stored_tensors

_SOURCES = "weight_sources"  # of a module: a `_FourBitWeight` for each of its weights that is held so, by name
_SCALE_BYTES = "four_bit_scale_bytes"  # of a meta model's module: likewise, the bytes of each one's scales


class _FourBitWeight(NamedTuple):
    """A module's weight that is held as codes. Calling this returns its values."""

    module: nn.Module
    name: str
    form: FourBitFormat

    @property
    def shape(self) -> torch.Size:
        return self.form.shape

    @property
    def codes(self) -> nn.Parameter:
        return getattr(self.module, self.name)  # each time, since FSDP2 swaps the parameter

    def __call__(self) -> Tensor:
        return self.form.dequantize(self.codes.detach())


def four_bit_names(model: nn.Module, recipe: Recipe, spec: ModelSpec) -> list[str]:
    """Return the stock names of the weights that a run holds in 4 bits.

    Those are the decoder layers' linear layers and, with `load_in_4bit`, their experts. Left out are routers and
    indexers, which would choose otherwise if they were rounded, whatever trains in full, and what a 4-bit base has
    left out.
    """
    if not holds_four_bits(recipe, spec):
        return []
    info = ModelInfo.of(model)
    in_layers = {module for layer in info.layers for module in layer.modules()}
    paths = [path for path, module in linear_layers(info).items() if type(module) is nn.Linear and module in in_layers]
    if spec.quantizes_experts:
        # Mamba's out_proj is read without a call only by kernels that a patched model never runs.
        left_out = {path for path in bypassed_layers(info) if not path.endswith(".out_proj")}
        left_out |= router_layers(info) | indexer_layers(info)
        paths = [path for path in paths if path not in left_out]
    skipped = _published_settings(spec).get("llm_int8_skip_modules") or []
    names = [f"{path}.weight" for path in paths if not is_skipped(path, skipped)]
    if spec.quantizes_experts and recipe.load_in_4bit:
        names += expert_stacks(info)
    in_full = (spec.lora.modules_to_save or ()) if spec.lora else module_names(recipe.lora_modules_to_save)
    if not (names := [name for name in names if not any(f".{whole}." in f".{name}" for whole in in_full)]):
        raise UserError("load_in_4bit needs a model whose layers hold nn.Linear modules or experts")
    return names


class FourBitWeights:
    """Replaces the named weights of a patched model by empty codes on `device`. `read` gives their contents."""

    def __init__(
        self, model: nn.Module, names: list[str], recipe: Recipe, spec: ModelSpec, device: torch.device
    ) -> None:
        self._recipe, self._spec, self._weights = recipe, spec, dict[str, _FourBitWeight]()
        stock, replaced = ModelInfo.of(model).model, dict[Tensor, tuple[nn.Parameter, FourBitFormat]]()
        for name, (module, own_name) in _places(stock, names).items():
            if (plain := getattr(module, own_name)) not in replaced:  # layers may share a weight
                form = FourBitFormat(plain.shape, torch_dtype(recipe))
                replaced[plain] = nn.Parameter(torch.empty(form.words, dtype=CODES_DTYPE, device=device), False), form
                self._weights[name] = _FourBitWeight(module, own_name, form)
            if not _sources(module) and not is_fused_experts(module):
                # The stock path now leads to PEFT's wrapper, if there is one, which reads the weight too.
                _Dequantizer(module).attach(stock.get_submodule(name.rpartition(".")[0]))
            parameter_slots(module)[own_name], form = replaced[plain]
            vars(module).setdefault(_SOURCES, {})[own_name] = _FourBitWeight(module, own_name, form)

    def read(self, device: torch.device) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """Quantize the base's weights one at a time on `device`, and yield each parameter with its whole codes."""
        if not self._weights:
            return
        base = open_base(self._recipe, self._spec)
        # Quantizing a 4-bit base's values again would not quite give its codes back.
        published = published_codes(base, list(self._weights), self._spec)
        for name, weight in self._weights.items():
            if name in published:
                yield weight.codes, weight.form.adopt(*published[name], device)
            else:
                yield weight.codes, weight.form.quantize(base.read(name), device)


class _Dequantizer:
    """Gives a module's 4-bit weights their values during each call."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._codes = module, dict[str, nn.Parameter]()

    def attach(self, called: nn.Module) -> None:
        called.register_forward_pre_hook(self._enter)
        called.register_forward_hook(self._leave, always_call=True)  # a recompute ends early, with an exception

    def _enter(self, *_: object) -> None:
        for name, weight in _sources(self._module).items():
            self._codes[name] = weight.codes
            parameter_slots(self._module)[name] = nn.Parameter(weight(), requires_grad=False)

    def _leave(self, *_: object) -> None:
        parameter_slots(self._module).update(self._codes)
        self._codes.clear()


def values_of(module: nn.Module, name: str, held: Tensor) -> Tensor:
    """Return the values of a module's weight, given all that the parameter of that name holds between calls."""
    weight = _sources(module).get(name)
    return weight.form.dequantize(held) if weight else held


def four_bit_codes(model: nn.Module) -> set[Tensor]:
    """Return the parameters that hold codes."""
    return {weight.codes for module in model.modules() for weight in _sources(module).values()}


def mark_four_bit_weights(model: nn.Module, recipe: Recipe, spec: ModelSpec) -> None:
    """Note on a meta model which weights will be held in 4 bits, for `four_bit_scale_bytes`. They keep their shapes."""
    published = _published_settings(spec)
    for module, name in _places(ModelInfo.of(model).model, four_bit_names(model, recipe, spec)).values():
        weight = getattr(module, name)
        has_plain_scales = published and weight.ndim == 2 and not published.get("bnb_4bit_use_double_quant")
        scale_bytes = weight.numel() / BLOCK * (4 if has_plain_scales else 1 + 4 / 256)
        vars(module).setdefault(_SCALE_BYTES, {})[name] = scale_bytes


def four_bit_scale_bytes(model: nn.Module) -> dict[Tensor, float]:
    """Return the weights that `mark_four_bit_weights` has marked, each with the bytes of its scales."""
    marks = ((module, vars(module).get(_SCALE_BYTES, {})) for module in model.modules())
    return {getattr(module, name): size for module, sizes in marks for name, size in sizes.items()}


def published_codes(
    base: BaseWeights, names: list[str], spec: ModelSpec
) -> dict[str, tuple[Tensor, dict[str, Tensor]]]:
    """Return the codes and the state of each of these weights that the base itself stores in 4 bits."""
    stored = stored_tensors(spec.base) if _published_settings(spec) else {}
    states, found = four_bit_states(stored), {}
    for name in names:
        conversion = base.conversions.get(name)
        if conversion and conversion.converter is None and (key := conversion.keys[0]) in states:
            found[name] = stored[key], states[key]
    return found


def rounded_to_four_bits(weight: Tensor) -> Tensor:
    """Return the values that a run computes with once it has quantized this weight."""
    form = FourBitFormat(weight.shape, weight.dtype)
    return form.dequantize(form.quantize(weight, work_device())).cpu()


def _sources(module: nn.Module) -> dict[str, _FourBitWeight]:
    return vars(module).get(_SOURCES, {})


def _places(model: nn.Module, names: list[str]) -> dict[str, tuple[nn.Module, str]]:
    """Return the module that holds each weight of these stock names, under PEFT's wrappers, and its name there."""
    everywhere = {
        stock_name(f"{path}.{name}"): (module, name)
        for path, module in model.named_modules()
        for name in parameter_slots(module)
    }
    return {name: everywhere[name] for name in names}


def _published_settings(spec: ModelSpec) -> dict[str, list[str]]:
    return spec.quantization.settings if spec.quantization and spec.quantization.method == BNB_4BIT else {}
