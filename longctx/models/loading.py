"""From a recipe and its `ModelSpec` to a patched model that is ready to train."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedConfig, PreTrainedModel, set_seed

from longctx._compat.transformers import sequential_loading
from longctx.config import Recipe
from longctx.errors import UserError, as_user_error
from longctx.hf.layers.fp8 import why_no_fp8_linear
from longctx.hf.mixers.finding import find_mixers
from longctx.hf.model_info import ModelInfo, is_adapter_weight, layer_shapes
from longctx.hf.patch import apply_patch, check_patchable, patch
from longctx.hf.state import PatchOptions
from longctx.memory.layer_plan import LayerPlan
from longctx.models.building import build_model, meta_model
from longctx.models.lora import TrainableModel, make_trainable
from longctx.models.lora.dora import initial_magnitudes
from longctx.models.spec import ModelSpec, holds_four_bits, torch_dtype
from longctx.models.weights.base import open_base
from longctx.models.weights.four_bit import FourBitWeights, four_bit_names, mark_four_bit_weights
from longctx.models.weights.quantization import work_device
from longctx_kernels.attention.contract import Options
from longctx_kernels.attention.dispatch import backend_for


def dry_run(recipe: Recipe, spec: ModelSpec, *, check_kernels: bool = True) -> TrainableModel:
    """Return the patched model on the meta device, so that a recipe's mistakes show before any weight loads."""
    if spec.quantization and not recipe.random_init:
        spec.quantization.refuse_if_unsupported(spec.base.name)
    stock = meta_model(recipe, spec)
    info = ModelInfo.of(stock)
    check_patchable(info)
    if info.head is None:
        raise UserError(f"{type(stock).__name__} has no head that predicts text, so it cannot be trained on text")
    with torch.device("meta"):
        model = make_trainable(stock, recipe, spec)
    mark_four_bit_weights(model, recipe, spec)
    patch(model, fp8_linear=recipe.fp8_linear and check_kernels)
    if check_kernels:
        _check_kernels(recipe, spec.config)
    if (name := find_mixers(info).out_of_reach) and recipe.sequence_parallel_size > 1:
        raise UserError(f"this model has {name}, so its rows cannot be shared; set sequence_parallel_size 1")
    if name and recipe.packing:
        raise UserError(f"this model has {name}, which would carry one document into the next; set packing false")
    return model


def load_model(recipe: Recipe, spec: ModelSpec, device: torch.device, plan: LayerPlan | None = None) -> TrainableModel:
    """Return the whole model on one device. Weights that train are float32, or small updates would round away."""
    quantized = four_bit_names(meta_model(recipe, spec), recipe, spec) if holds_four_bits(recipe, spec) else []
    # Given a GPU, transformers would first reserve the memory of the whole model in 16 bits.
    model = make_trainable(load_weights(recipe, spec, None if quantized else device, quantized), recipe, spec)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not trains_in_16_bits(recipe, name, parameter):
            parameter.data = parameter.data.float()
    patch_for_training(model, recipe, plan)
    with torch.no_grad():
        if quantized:
            for parameter, codes in FourBitWeights(model, quantized, recipe, spec, device).read(device):
                parameter.copy_(codes)
            model.to(device)
        for parameter, magnitudes in initial_magnitudes(model):
            parameter.copy_(magnitudes)
    return model


def trains_in_16_bits(recipe: Recipe, name: str, parameter: nn.Parameter) -> bool:
    """Return whether 8-bit AdamW rounds this weight stochastically. At odd sizes its moments would be 16 bits too."""
    large = parameter.ndim > 1 and parameter.numel() >= 4096 and parameter.numel() % 256 == 0
    rounds = recipe.optim == "adamw_torch_8bit" and recipe.dtype == "bfloat16"
    return rounds and large and parameter.requires_grad and not is_adapter_weight(name)


def load_weights(
    recipe: Recipe, spec: ModelSpec, device_map: torch.device | str | None = None, unread: Collection[str] = ()
) -> PreTrainedModel:
    """Return the stock model in the recipe's dtype. A quantized base is dequantized.

    The weights named in `unread` are zeros, which on the host take no memory.
    """
    set_seed(recipe.seed)
    if recipe.random_init:
        place = torch.device(device_map) if device_map else contextlib.nullcontext()
        with place, as_user_error(f"cannot make random weights on engine {recipe.engine}"):
            return build_model(recipe, spec.config)
    base = open_base(recipe, spec)
    options: dict[str, Any] = {"dtype": torch_dtype(recipe), "device_map": device_map, "use_kernels": False}
    with sequential_loading(), as_user_error(f"cannot load the weights of {spec.base.name}"):
        model, report = type(base.model).from_pretrained(
            None, config=base.model.config, state_dict=base.without(unread), output_loading_info=True, **options
        )
    unused = tuple(f"{tower}." for tower in ModelInfo.of(model).towers())
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise UserError(f"{spec.base.name} lacks {len(missing)} of its weights, such as {missing[0]}")
    model.name_or_path = model.config.name_or_path = spec.base.name
    return model


def load_local_rows(
    recipe: Recipe, spec: ModelSpec, rank: int, ranks: int, unread: Collection[str] = ()
) -> PreTrainedModel:
    """Return the stock model on the host, with each weight cut down to `local_rows` as soon as it has been read.

    transformers' own sharded loaders fuse all of a checkpoint's experts at once, or need an expert for every rank.
    """
    already_cut = set()

    def cut(_module: nn.Module, _name: str, weight: nn.Parameter) -> None:
        is_unread = weight.untyped_storage().nbytes() < weight.nbytes
        if not (weight.is_meta or is_unread or weight in already_cut):  # a tied weight comes twice
            already_cut.add(weight)
            weight.data = local_rows(weight.data, rank, ranks).clone()

    with register_module_parameter_registration_hook(cut):
        return load_weights(recipe, spec, unread=unread)


def local_rows(whole: Tensor, rank: int, ranks: int) -> Tensor:
    """Return a view of the rows that FSDP2 gives a rank. The last ranks may get fewer, or none."""
    rows = torch.atleast_1d(whole)
    share = -(-len(rows) // ranks)
    return rows[rank * share : (rank + 1) * share]


def patch_for_training(model: TrainableModel, recipe: Recipe, plan: LayerPlan | None = None) -> TrainableModel:
    """Patch a model with the recipe's options. `plan` says what its layers keep, and by default none keeps all."""
    # Autocast leaves embeddings alone, and float32 ones would double the size of every activation.
    model.get_input_embeddings().register_forward_hook(functools.partial(_cast_output, torch_dtype(recipe)))
    options = PatchOptions(
        offload_activations=recipe.offload_activations,
        fp8_attention=recipe.fp8_attention,
        fp8_linear=recipe.fp8_linear,
        attention_backend=recipe.attention_backend,
        share_prefixes=recipe.share_prefixes,
        plan=plan or LayerPlan(),
    )
    return apply_patch(model, options).train()


def attention_backends(recipe: Recipe, config: PreTrainedConfig) -> list[str]:
    """Return the backends that the model's layers will use. Raise if one that the recipe insists on cannot run."""
    options, names = Options(backend=recipe.attention_backend, fp8=recipe.fp8_attention), []
    for shape in dict.fromkeys(shape for shape in layer_shapes(config.get_text_config()) if shape.heads):
        own = dataclasses.replace(options, softcap=shape.softcap, dropout=shape.attention_dropout)
        names.append(backend_for(shape.head_dim, torch_dtype(recipe), work_device(), own))
    return list(dict.fromkeys(names))


def _check_kernels(recipe: Recipe, config: PreTrainedConfig) -> None:
    if recipe.fp8_attention and (dropout := getattr(config.get_text_config(), "attention_dropout", 0)):
        raise UserError(f"fp8_attention has no dropout; set attention_dropout ({dropout}) to 0 in config.json")
    if recipe.fp8_attention or recipe.attention_backend:
        try:
            attention_backends(recipe, config)
        except NotImplementedError as error:
            key = "attention_backend" if recipe.attention_backend else "fp8_attention"
            raise UserError(f"{key} is set: {error}") from None
    if recipe.fp8_linear and (obstacle := why_no_fp8_linear(work_device(), torch_dtype(recipe))):
        raise UserError(f"fp8_linear cannot run here: {obstacle}")


def _cast_output(dtype: torch.dtype, _module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output.to(dtype)
