"""`register`, `patch` and `unpatch`."""

import inspect
from typing import Any, TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from longctx.hf.batch.masks import describe_mask
from longctx.hf.decoder import DecoderForward, checkpoint_alone, decoder_layers, output_head, text_decoder
from longctx.hf.layers.fp8 import fp8_candidates, use_fp8
from longctx.hf.layers.fusion import fuse
from longctx.hf.layers.rope_tables import RotaryForward, is_rotary, length_dependent_from
from longctx.hf.loss.forward import causal_lm_forward, text_only_forward
from longctx.hf.mixers.attention import NAME, attend
from longctx.hf.mixers.unsupported import (
    refuse_packed_prompt_learning,
    sparse_attention_in_config,
    token_mixers_in_model,
)
from longctx.hf.overrides import override, restore
from longctx_kernels.attention.dispatch import check_backend_name

Model = TypeVar("Model", bound=nn.Module)

_BEFORE = "_longctx_before"


def register() -> None:
    """Offer `attn_implementation="longctx"` to transformers: longctx's attention, and nothing else of it."""
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, describe_mask)


def patch(
    model: Model,
    *,
    offload_activations: bool | None = None,
    fp8_attention: bool = False,
    fp8_linear: bool = False,
    attention_backend: str | None = None,
) -> Model:
    """Give a causal LM longctx's attention, chunked loss, checkpointing and fused layers, in place.

    Args:
        model: a transformers model, or a PEFT model around one.
        offload_activations: whether checkpointed layers keep their activations in pinned host memory.
            By default, as many do as must for a step to fit on the GPU.
        fp8_attention: run attention in 8 bits, on an H100 or H200. Not exact.
        fp8_linear: run the decoder's linear layers in torchao's FP8. Not exact.
            A call that is given a KV cache, as in generate(), uses neither.
        attention_backend: "hopper", "cudnn", "triton" or "torch": attention runs there, or raises with the reason.
            By default each call takes the fastest backend that can run it.
    """
    check_backend_name(attention_backend)
    inner = _transformers_model(model)
    decoder = text_decoder(inner)
    check_patchable(inner)
    layers = decoder_layers(decoder)
    fp8_linears = fp8_candidates(layers) if fp8_linear else []
    register()
    unpatch(model)

    checkpointed = [module for module in (decoder, *layers) if hasattr(module, "gradient_checkpointing")]
    models = [module for module in inner.modules() if isinstance(module, PreTrainedModel)]
    vars(inner)[_BEFORE] = [
        *((m.config, "_attn_implementation_internal", m.config._attn_implementation) for m in models),
        *((m, "gradient_checkpointing", m.gradient_checkpointing) for m in checkpointed),
        *((m, "_gradient_checkpointing_func", vars(m).get("_gradient_checkpointing_func")) for m in checkpointed),
    ]
    inner.set_attn_implementation(NAME)
    for module in checkpointed:
        module.gradient_checkpointing, module._gradient_checkpointing_func = True, checkpoint_alone

    fuse(decoder)
    for linear in fp8_linears:
        use_fp8(linear)
    rotary = RotaryForward()
    for module in filter(is_rotary, decoder.modules()):
        override(module, rotary if module in decoder.children() else RotaryForward())
    per_document = length_dependent_from(decoder.config) is not None and any(map(is_rotary, decoder.children()))
    mixers = token_mixers_in_model(decoder)
    forward = DecoderForward(
        layers,
        rotary if per_document else None,
        mixers,
        offload=offload_activations,
        fp8_attention=fp8_attention,
        attention_backend=attention_backend,
    )
    override(decoder, forward)
    if per_document and hasattr(inner, "generate"):
        override(inner, rotary.generate, "generate")
    if inner.base_model not in (inner, decoder):
        override(inner.base_model, text_only_forward)
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        override(model, refuse_packed_prompt_learning)
    if output_head(inner) is not None:
        override(inner, causal_lm_forward)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place. A model that is not patched is left as it is."""
    inner = _transformers_model(model)
    for module in model.modules():
        restore(module)
    for owner, attribute, value in vars(inner).pop(_BEFORE, ()):
        setattr(owner, attribute, value)
    return model


def _transformers_model(model: nn.Module) -> Any:
    """Return the outermost transformers model, under any wrappers of PEFT's or PyTorch's."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise ValueError(f"longctx patches transformers models, and a {type(model).__name__} neither is nor holds one")


def check_patchable(model: PreTrainedModel) -> None:
    """Raise NotImplementedError, with the reason, if `patch` cannot make this model exact."""
    decoder = text_decoder(model)
    parameters = {} if decoder is None else inspect.signature(type(decoder).forward).parameters
    # An encoder that can also decode, as BERT can, has `is_decoder`, and may count positions from elsewhere than 0.
    if getattr(model.config, "is_encoder_decoder", False) or (
        "encoder_hidden_states" in parameters and hasattr(decoder.config, "is_decoder")
    ):
        reason = "it is, or comes from, an encoder or an encoder-decoder"
    elif decoder is None or not decoder._can_set_attn_implementation() or not decoder_layers(decoder):
        reason = "it does not use transformers' attention interface"
    elif "position_ids" not in parameters:
        reason = "it takes no position_ids"
    elif kinds := sparse_attention_in_config(decoder.config):
        reason = f"it has chunked or sparse attention ({', '.join(kinds)})"
    else:
        return
    raise NotImplementedError(f"longctx cannot patch {type(model).__name__}: {reason}")
