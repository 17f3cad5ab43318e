"""`register`, `patch` and `unpatch`."""

import functools
import inspect
from typing import TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from longctx._compat.transformers import (
    ATTENTION_IMPLEMENTATION,
    CHECKPOINT_FUNCTION,
    attention_implementation,
    uses_attention_interface,
)
from longctx.hf.batch.masks import describe_mask
from longctx.hf.decoder import decoder_forward
from longctx.hf.implicit_state import checkpoint_layer
from longctx.hf.layers import rope_tables
from longctx.hf.layers.fp8 import fp8_candidates, use_fp8
from longctx.hf.layers.fusion import fuse
from longctx.hf.loss.forward import causal_lm_forward
from longctx.hf.mixers import temperature
from longctx.hf.mixers.attention_function import NAME, attend
from longctx.hf.mixers.finding import find_mixers, unknown_sparse_attention
from longctx.hf.mixers.indexed.forwards import patch_indexed_attention
from longctx.hf.mixers.indexed.helpers import takes_selection
from longctx.hf.mixers.recurrent.costs import UNKNOWN
from longctx.hf.mixers.recurrent.forwards import patch_mixer
from longctx.hf.model_info import ModelInfo
from longctx.hf.overrides import override, restore
from longctx.hf.state import PatchOptions, PatchState
from longctx.hf.wrappers import handing_down_forward, prompt_learning_forward, text_only_forward
from longctx_kernels.attention.dispatch import check_backend_name

Model = TypeVar("Model", bound=nn.Module)

_STATE = "_longctx_state"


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
    share_prefixes: bool = True,
) -> Model:
    """Give a causal LM longctx's attention and scans, chunked loss, checkpointing and fused layers, in place.

    Args:
        model: a transformers model, or a PEFT model around one.
        offload_activations: whether checkpointed layers keep their activations in pinned host memory.
            By default, as many do as must for a step to fit on the GPU.
        fp8_attention: run attention in 8 bits, on an H100 or H200. Not exact.
        fp8_linear: run the decoder's linear layers in torchao's FP8. Not exact.
            A call that is given a KV cache, as in generate(), uses neither.
        attention_backend: "hopper", "cudnn", "triton" or "torch": attention runs there, or raises with the reason.
            By default each call takes the fastest backend that can run it.
        share_prefixes: compute what a batch's documents begin with once, wherever that is exact and saves time.
    """
    options = PatchOptions(
        offload_activations=offload_activations,
        fp8_attention=fp8_attention,
        fp8_linear=fp8_linear,
        attention_backend=attention_backend,
        share_prefixes=share_prefixes,
    )
    return apply_patch(model, options)


def apply_patch(model: Model, options: PatchOptions) -> Model:
    """Patch a model as `patch` does. Nothing is changed until all that can refuse it has passed."""
    check_backend_name(options.attention_backend)
    info = ModelInfo.of(model)
    check_patchable(info)
    if options.fp8_attention and info.indexers():
        raise NotImplementedError("fp8_attention cannot run indexed attention; turn it off")
    fp8_linears = fp8_candidates(info) if options.fp8_linear else []
    register()
    unpatch(model)
    if getattr(info.model, "use_kernels", False):  # each train() and eval() would put the Hub's forwards over ours
        info.model.use_kernels = False

    outer, decoder = info.model, info.decoder
    state = PatchState(info, options, find_mixers(info), rope_tables.can_choose_per_document(decoder), [])
    vars(outer)[_STATE] = state
    for part in (module for module in outer.modules() if isinstance(module, PreTrainedModel)):
        state.originals.append((part.config, ATTENTION_IMPLEMENTATION, attention_implementation(part.config)))
    if state.mixers.has_attention:
        outer.set_attn_implementation(NAME)
    for module in (module for module in (decoder, *info.layers) if hasattr(module, "gradient_checkpointing")):
        for attribute, value in (("gradient_checkpointing", True), (CHECKPOINT_FUNCTION, checkpoint_layer)):
            state.originals.append((module, attribute, getattr(module, attribute, None)))
            setattr(module, attribute, value)

    fuse(decoder)
    for module, mixer in state.mixers.recurrent.items():
        patch_mixer(module, is_known=mixer.name != UNKNOWN)
    for module in decoder.modules():
        if state.mixers.index_block_size is not None and takes_selection(module):
            patch_indexed_attention(module)
        if vars(module).get(temperature.SWITCH):
            state.originals.append((module, temperature.SWITCH, getattr(module, temperature.SWITCH)))
            setattr(module, temperature.SWITCH, False)
    for linear in fp8_linears:
        use_fp8(linear)
    rope_tables.keep_exact(outer, decoder)
    override(decoder, functools.partial(decoder_forward, state))
    if outer.base_model not in (outer, decoder):
        override(outer.base_model, text_only_forward)
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        override(model, prompt_learning_forward)
    if info.head is not None:
        forward = functools.partial(causal_lm_forward, state)
        override(outer, forward if state.mixers.has_attention else functools.partial(handing_down_forward, forward))
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place. A model that is not patched is left as it is."""
    state = vars(ModelInfo.of(model).model).pop(_STATE, None)
    for module in model.modules():
        restore(module)
    for owner, attribute, value in state.originals if state else ():
        setattr(owner, attribute, value)
    return model


def options_of(model: nn.Module) -> PatchOptions | None:
    """Return the options that a model was patched with, or None if it is not patched."""
    state = vars(ModelInfo.of(model).model).get(_STATE)
    return state and state.options


def check_patchable(info: ModelInfo) -> None:
    """Raise NotImplementedError, with the reason, if `patch` cannot make this model exact."""
    model, decoder = info.model, info.decoder
    parameters = {} if decoder is None else inspect.signature(type(decoder).forward).parameters
    # An encoder that can also decode, as BERT can, has `is_decoder`, and may count positions from elsewhere than 0.
    if getattr(model.config, "is_encoder_decoder", False) or (
        "encoder_hidden_states" in parameters and hasattr(decoder.config, "is_decoder")
    ):
        reason = "it is, or comes from, an encoder or an encoder-decoder"
    elif decoder is not None and (mixers := find_mixers(info)).recurrent and not mixers.has_attention:
        return
    elif decoder is None or not uses_attention_interface(decoder) or not info.layers:
        reason = "it does not use transformers' attention interface"
    elif "position_ids" not in parameters:
        reason = "it takes no position_ids"
    elif name := unknown_sparse_attention(info):
        reason = f"it has {name}"
    else:
        return
    raise NotImplementedError(f"longctx cannot patch {type(model).__name__}: {reason}")
