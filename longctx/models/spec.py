"""Which model a run trains, worked out from its recipe and a few small files, before any weight is read."""

from __future__ import annotations

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from peft import LoraConfig
from transformers import AutoConfig, PreTrainedConfig

from longctx.config import Recipe, as_list
from longctx.errors import UserError, as_user_error
from longctx.models.repository import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Repository
from longctx.models.rope import copy_rope, extend_context, state_scaled_context
from longctx.models.weights.quantization import BNB_4BIT, Quantization, take_quantization
from longctx.models.weights.stored import Weights, weights_entry

ADAPTER_BASE_CONFIG = "base_config.json"  # in an adapter's folder: its base's config, with the RoPE that it needs

# PEFT's options that change the base, or make an adapter more than a change of weights.
_UNSUPPORTED_LORA = ("layer_replication", "alora_invocation_tokens", "arrow_config", "lora_bias", "use_qalora")
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


class TokenRows(NamedTuple):
    """The tokens whose rows of the embedding and of the head train beside LoRA."""

    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


@dataclass(frozen=True)
class ModelSpec:
    config: PreTrainedConfig  # as it is trained: with the run's RoPE and vocabulary, and not quantized
    base: Repository = Repository("")  # noqa: RUF009 (it is frozen)
    base_config: PreTrainedConfig | None = None  # as it is published, but for its quantization
    quantization: Quantization | None = None
    adapter: Repository | None = None  # that the run continues
    lora: LoraConfig | None = None  # an adapter's or a checkpoint's, in place of the recipe's keys
    token_rows: TokenRows = TokenRows()  # noqa: RUF009 (it is a tuple)
    weights: Weights | None = None  # to load in place of the base's
    quantizes_experts: bool = True  # under QLoRA. A run that longctx 0.1 began quantizes its routers instead

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def base_vocab_size(self) -> int:
        return (self.base_config or self.config).get_text_config().vocab_size

    def generation_settings(self) -> dict[str, Any]:
        """Return the adapter's or base's generation config as JSON: transformers will not save all that it loads."""
        found = (source.read_json(GENERATION_CONFIG) for source in (self.adapter, self.base) if source)
        return next(filter(None, found), {})


def describe_model(recipe: Recipe, *, may_exceed: bool = False) -> tuple[Recipe, ModelSpec]:
    """Return the recipe, with the LoRA keys of an adapter that it continues, and its model.

    Args:
        recipe: its `model_name_or_path` is a model or an adapter.
        may_exceed: whether `max_length` may go beyond the model's context, as in an evaluation.
    """
    repository = Repository.find(recipe.model_name_or_path, revision=recipe.model_revision)
    if recipe.model_revision and not repository.on_hub:
        raise UserError(f"model_revision needs a model on the Hub, and {repository.name} is a folder; remove it")
    if (settings := repository.read_json(ADAPTER_CONFIG)) is None:
        spec = describe_base(repository, recipe.trust_remote_code)
    else:
        spec = _describe_adapter(repository, settings, recipe.trust_remote_code)
        recipe = _with_lora_keys(recipe, spec.lora)
    text = spec.config.get_text_config()
    extend_context(text, recipe, may_exceed=may_exceed)
    with as_user_error(
        f"{text.model_type} does not take these RoPE settings; try rope_type longrope, or rope_theta alone"
    ):
        text.validate()
    return recipe, spec


def describe_base(base: Repository, trust_remote_code: bool) -> ModelSpec:
    """Return a model as it is published."""
    has_code, name, revision = "auto_map" in (base.read_json(CONFIG) or {}), base.name, base.revision
    if has_code and trust_remote_code and base.on_hub:
        # Given the model's name, transformers would build it from the code of the newest commit.
        name, revision = str(base.files([CONFIG, "*.py"])[CONFIG].parent), None
    needs_code = has_code and not trust_remote_code
    with as_user_error(f"cannot read the {CONFIG} of {base.name}" + " without trust_remote_code" * needs_code):
        published = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    quantization, config = take_quantization(published, base), copy.deepcopy(published)
    state_scaled_context(config.get_text_config())
    return ModelSpec(config, base, published, quantization)


def read_lora_config(settings: dict[str, object], source: str) -> LoraConfig:
    """Return the contents of an adapter_config.json as settings for training, or refuse them."""
    if settings.get("peft_type") != "LORA":
        raise UserError(f"{source} is a {settings.get('peft_type')} adapter, and longctx trains only LoRA")
    unsupported = [key for key in _UNSUPPORTED_LORA if settings.get(key)]
    if settings.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        unsupported.append(f"init_lora_weights {settings['init_lora_weights']}")
    if unsupported:
        raise UserError(f"{source} uses {unsupported[0]}, which longctx cannot train; merge it into its base first")
    ours = {"task_type": "CAUSAL_LM", "inference_mode": False, "init_lora_weights": True, "auto_mapping": None}
    with as_user_error(f"PEFT does not take the {ADAPTER_CONFIG} of {source}"):
        return LoraConfig.from_peft_type(**settings | ours | {"trainable_token_indices": None})


def torch_dtype(recipe: Recipe) -> torch.dtype:
    return getattr(torch, str(recipe.dtype))


def holds_four_bits(recipe: Recipe, spec: ModelSpec) -> bool:
    """Return whether the frozen weights are held in 4 bits. A 4-bit base stays so wherever QLoRA can run."""
    is_published_so = spec.quantization is not None and spec.quantization.method == BNB_4BIT
    can_run = recipe.engine in ("ddp", "fsdp") and not (recipe.fp8_linear or recipe.random_init)
    return recipe.load_in_4bit or (is_published_so and recipe.lora_r is not None and can_run)


def module_names(value: str | list[str] | None) -> list[str]:
    """Return the names in a recipe's value, which may be a list, or text with commas or spaces between them."""
    return [name for entry in as_list(value) for name in entry.replace(",", " ").split()]


def _describe_adapter(adapter: Repository, settings: dict[str, object], trust_remote_code: bool) -> ModelSpec:
    lora = read_lora_config(settings, adapter.name)
    if adapter.file(CONFIG) and weights_entry(adapter):  # as transformers reads a folder that holds both
        base = adapter
    elif lora.base_model_name_or_path:
        label = f"the base of the adapter {adapter.name} (base_model_name_or_path in its {ADAPTER_CONFIG}):"
        base = Repository.find(lora.base_model_name_or_path, label, lora.revision)
    else:
        raise UserError(
            f"the adapter {adapter.name} names no base; set base_model_name_or_path in its {ADAPTER_CONFIG}"
        )
    spec = describe_base(base, trust_remote_code)
    if (trained_with := adapter.read_json(ADAPTER_BASE_CONFIG)) is not None:
        with as_user_error(f"cannot read the {ADAPTER_BASE_CONFIG} of {adapter.name}"):
            text = type(spec.config).from_dict(trained_with).get_text_config()
        state_scaled_context(text)
        copy_rope(text, spec.config.get_text_config())
    return dataclasses.replace(spec, adapter=adapter, lora=lora)


def _with_lora_keys(recipe: Recipe, lora: LoraConfig) -> Recipe:
    """Fill in the rank and scale of the adapter that a recipe continues, and refuse keys that contradict it."""
    advice = f"the adapter {recipe.model_name_or_path} keeps its own shape, so remove that key, or merge it first"
    if recipe.random_init:
        raise UserError("random_init makes new weights, on which an adapter means nothing; remove it")
    for key, own in (("lora_r", lora.r), ("lora_alpha", lora.lora_alpha)):
        if getattr(recipe, key) not in (None, own):
            raise UserError(f"{key} is {getattr(recipe, key)}, not {own}; {advice}")
    for key in ("use_rslora", "use_dora"):
        if getattr(recipe, key) and not getattr(lora, key):
            raise UserError(f"{key} is set, which is new; {advice}")
    if recipe.lora_expert_r not in (None, lora.r, *lora.rank_pattern.values()):
        raise UserError(f"lora_expert_r is {recipe.lora_expert_r}, which is new; {advice}")
    if recipe.lora_target_parameters == [] and lora.target_parameters:
        raise UserError(f"lora_target_parameters is empty, not {', '.join(sorted(lora.target_parameters))}; {advice}")
    adapted = {
        "lora_target_parameters": (),
        "lora_target_modules": [lora.target_modules] if isinstance(lora.target_modules, str) else lora.target_modules,
        "lora_modules_to_save": lora.modules_to_save,
    }
    weights = [*(lora.target_parameters or ())]
    weights += ["gate_proj"] if any(name.endswith("gate_up_proj") for name in weights) else []
    for key, own in adapted.items():
        for name in set(module_names(getattr(recipe, key))) - {"all-linear"}:
            if not any(name in entry or entry in name for entry in (*(own or ()), *weights)):
                raise UserError(f"{key} has {name}, which is new; {advice}")
    dropout = recipe.lora_dropout or lora.lora_dropout
    return dataclasses.replace(recipe, lora_r=lora.r, lora_alpha=lora.lora_alpha, lora_dropout=dropout)
