"""From a recipe to a patched model that is ready to train."""

import contextlib
import copy
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, set_seed
from transformers.initialization import no_init_weights

from longctx.config import Recipe, UserError, as_list, blaming
from longctx.hf.context import extend_context
from longctx.hf.decoder import text_decoder
from longctx.hf.fp8 import why_no_fp8_linear
from longctx.hf.patch import patch
from longctx.hf.quantised import four_bit_settings
from longctx.hf.support import token_mixers_in_model
from longctx_kernels.attention.contract import Options
from longctx_kernels.attention.dispatch import backend_for


def load_config(recipe: Recipe, *, may_exceed: bool = False) -> Any:
    source = model_source(recipe)
    path = Path(source)
    if path.exists() and not (path / "config.json").is_file():
        raise UserError(f"model_name_or_path {source} must be a folder that holds a config.json")
    if not path.exists() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        raise UserError(f"model_name_or_path {source} does not exist")
    with blaming(f"model_name_or_path {source} is neither a model's folder nor a model that the Hub gives us"):
        config = AutoConfig.from_pretrained(source, trust_remote_code=recipe.trust_remote_code)
    extend_context(config.get_text_config(), recipe, may_exceed=may_exceed)
    with blaming(f"{config.model_type} does not take these RoPE settings; try rope_type longrope, or rope_theta alone"):
        config.get_text_config().validate()  # as saving will, when the run is over
    return config


def rehearse(recipe: Recipe, config: Any) -> Any:
    """Build the model without memory, so that what is wrong with the recipe shows before any weight loads."""
    with torch.device("meta"):
        with blaming(f"cannot build {recipe.model_name_or_path} as a causal language model"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=recipe.trust_remote_code)
        model = make_trainable(model, recipe)
    patch(model, fp8_linear=recipe.fp8_linear)
    _check_fp8(recipe, config)
    mixers = token_mixers_in_model(text_decoder(model))
    if mixers and recipe.sequence_parallel_size > 1:
        raise UserError(f"this model has {mixers}, so its rows cannot be shared; set sequence_parallel_size 1")
    if mixers and recipe.packing:
        raise UserError(f"this model has {mixers}, which would carry one document into the next; set packing false")
    return model


def load_model(recipe: Recipe, config: Any, device: torch.device) -> Any:
    """Frozen weights are in the recipe's dtype. Those that train are float32, or small updates would round away."""
    model = make_trainable(load_weights(recipe, config, device), recipe)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not trains_in_16_bits(recipe, name, parameter):
            parameter.data = parameter.data.float()
    return patch_for_training(model, recipe)


def trains_in_16_bits(recipe: Recipe, name: str, parameter: nn.Parameter) -> bool:
    """The 8-bit optimizer rounds stochastically instead. At odd sizes its moments take the weight's own dtype."""
    large = parameter.ndim > 1 and parameter.numel() >= 4096 and parameter.numel() % 256 == 0
    rounds = recipe.optim == "adamw_torch_8bit" and recipe.dtype == "bfloat16"
    return rounds and large and parameter.requires_grad and ".lora_" not in name


def load_weights(recipe: Recipe, config: Any, device: torch.device | None = None) -> Any:
    """The stock model."""
    options: dict[str, Any] = {"dtype": _dtype(recipe), "trust_remote_code": recipe.trust_remote_code}
    if recipe.load_in_4bit:
        options["quantization_config"] = four_bit_settings(skeleton(recipe, config), recipe, _dtype(recipe))
        config = copy.deepcopy(config)  # which would otherwise tell final/ that it is quantised
    set_seed(recipe.seed)
    if recipe.random_init:
        with device or contextlib.nullcontext(), blaming(f"cannot make random weights on engine {recipe.engine}"):
            return AutoModelForCausalLM.from_config(config, **options)
    with blaming(f"cannot load the weights of {recipe.model_name_or_path} (random_init needs none)"):
        model, report = AutoModelForCausalLM.from_pretrained(
            model_source(recipe), config=config, output_loading_info=True, device_map=device, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{recipe.model_name_or_path} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model


def load_own_rows(recipe: Recipe, config: Any, rank: int, ranks: int) -> Any:
    """The stock model on the host, with each weight cut down to `own_rows` as soon as it has been read.

    transformers' own sharded loaders fuse all of a checkpoint's experts at once, or need an expert for every rank.
    """
    already_cut = set()

    def cut(_module: nn.Module, _name: str, weight: nn.Parameter) -> None:
        if not weight.is_meta and weight not in already_cut:  # a tied weight comes twice
            already_cut.add(weight)
            weight.data = own_rows(weight.data, rank, ranks).clone()

    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # its threads would read ahead without limit
    with register_module_parameter_registration_hook(cut):
        return load_weights(recipe, copy.deepcopy(config))


def own_rows(whole: Tensor, rank: int, ranks: int) -> Tensor:
    """A view of the rows that FSDP2 gives a rank. The last ranks may get fewer, or none."""
    rows = torch.atleast_1d(whole)
    share = -(-len(rows) // ranks)
    return rows[rank * share : (rank + 1) * share]


def skeleton(recipe: Recipe, config: Any) -> Any:
    """The stock model with its buffers. Its weights are never written, so they cost no memory."""
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=_dtype(recipe), trust_remote_code=recipe.trust_remote_code
        )
    model.tie_weights()
    return model


def replace_parameters(model: nn.Module, replacement: Callable[[nn.Parameter], Tensor]) -> None:
    """Tied weights stay tied."""
    replaced = {p: nn.Parameter(replacement(p), p.requires_grad) for p in model.parameters()}
    for module in model.modules():
        module._parameters.update({name: replaced[p] for name, p in module._parameters.items() if p is not None})


def make_trainable(model: Any, recipe: Recipe) -> Any:
    """Freeze what text does not pass through, and add LoRA if the recipe has it."""
    text_parameters = {*text_decoder(model).parameters(), *model.get_output_embeddings().parameters()}
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.requires_grad and parameter in text_parameters)
    set_seed(recipe.seed)  # the same adapters on every engine
    return model if recipe.lora_r is None else _with_lora(model, recipe)


def patch_for_training(model: Any, recipe: Recipe) -> Any:
    # Autocast leaves embeddings alone, and float32 ones would double the size of every activation.
    model.get_input_embeddings().register_forward_hook(functools.partial(_cast_output, _dtype(recipe)))
    fp8 = {"fp8_attention": recipe.fp8_attention, "fp8_linear": recipe.fp8_linear}
    return patch(model, offload_activations=recipe.offload_activations, **fp8).train()


def attention_backend(recipe: Recipe, config: Any) -> str:
    text = config.get_text_config()
    dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return backend_for(dim, _dtype(recipe), _kind_of_device(), Options(fp8=recipe.fp8_attention))


def _check_fp8(recipe: Recipe, config: Any) -> None:
    if recipe.fp8_attention:
        if dropout := getattr(config.get_text_config(), "attention_dropout", 0):
            raise UserError(f"fp8_attention has no dropout; set attention_dropout ({dropout}) to 0 in config.json")
        with blaming("fp8_attention is set"):
            attention_backend(recipe, config)
    if recipe.fp8_linear and (obstacle := why_no_fp8_linear(_kind_of_device(), _dtype(recipe))):
        raise UserError(f"fp8_linear cannot run here: {obstacle}")


def _kind_of_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _with_lora(model: Any, recipe: Recipe) -> Any:
    assert recipe.lora_r is not None
    targets, in_full = _names(recipe.lora_target_modules), _names(recipe.lora_modules_to_save)
    everything = targets == ["all-linear"]
    named = {"lora_target_modules": [] if everything else targets, "lora_modules_to_save": in_full}
    modules = dict(model.named_modules())
    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    for key, names in named.items():
        for name in names:
            # PEFT objects only if no name at all matches.
            if not (matches := [module for path, module in modules.items() if f".{path}".endswith(f".{name}")]):
                raise UserError(f"{key}: the model has no module named {name!r}")
            if any(module in embeddings for module in matches):
                _untie(model)
            if recipe.engine == "zero3" and (key == "lora_modules_to_save" or set(matches) & set(embeddings)):
                raise UserError(f"{key}: engine zero3 cannot train {name} beside LoRA; use engine fsdp")
    text_modules = {*text_decoder(model).modules(), *embeddings}
    towers = [path for path, module in modules.items() if isinstance(module, nn.Linear) and module not in text_modules]
    settings = LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.lora_r,
        lora_alpha=recipe.lora_alpha or 2 * recipe.lora_r,
        lora_dropout=recipe.lora_dropout,
        target_modules="all-linear" if everything else targets,
        exclude_modules=towers or None,
        modules_to_save=in_full or None,
    )
    with blaming("cannot add LoRA to this model"):
        return get_peft_model(model, settings)


def _untie(model: Any) -> None:
    """PEFT trains the embedding and the head apart. Merged into one shared matrix, each would change the other."""
    head = model.get_output_embeddings()
    if head.weight is model.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _names(value: str | list[str] | None) -> list[str]:
    return [name for entry in as_list(value) for name in entry.replace(",", " ").split()]


def _dtype(recipe: Recipe) -> torch.dtype:
    return getattr(torch, str(recipe.dtype))


def model_source(recipe: Recipe) -> str:
    name = recipe.model_name_or_path
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _cast_output(dtype: torch.dtype, _module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output.to(dtype)
