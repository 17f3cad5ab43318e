"""The forward of a patched text decoder. Trainers may call it directly, so all but the loss is set up here."""

import dataclasses
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from longctx._compat.transformers import attention_implementation
from longctx.hf import implicit_state
from longctx.hf.activations import offloading_as_needed
from longctx.hf.batch.context import BATCH_KEYWORD, BatchContext
from longctx.hf.batch.layout import has_gaps
from longctx.hf.batch.ordered.key_blocks import KeyBlocks
from longctx.hf.batch.ordered.recurrence import Recurrence
from longctx.hf.batch.padding import RightPadding
from longctx.hf.describing import cache_of, describe_batch, inputs_of
from longctx.hf.kv_cache import growing_in_place
from longctx.hf.layers.experts import fuse_expert_lora
from longctx.hf.layers.lora import fuse_lora
from longctx.hf.loss.labels import refuse_crossing_labels
from longctx.hf.mixers.attention_function import NAME
from longctx.hf.mixers.finding import refuse_packing
from longctx.hf.overrides import Forward, by_name
from longctx.hf.sharing import Sharing
from longctx.hf.state import PatchState
from longctx.memory.layer_plan import LayerPlan
from longctx_kernels.runtime import say_once

_DESCRIBING = ("position_ids", "attention_mask", "cu_seq_lens_q", "seq_idx", "branch_starts", BATCH_KEYWORD)
# All that the batch's context now tells. transformers' scans would refuse `seq_idx` without their CUDA packages, and
# some decoders would drop queries by `logits_to_keep`, after the spans are built.
_NOT_HANDED_ON = (BATCH_KEYWORD, "branch_starts", "seq_idx", "logits_to_keep")


@torch.compiler.disable
def decoder_forward(state: PatchState, decoder: PreTrainedModel, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Run the stock forward with the batch's context among its arguments, and check what that pass showed."""
    arguments, outer, mixers = by_name(decoder, args, kwargs), implicit_state.outer_arguments(), state.mixers
    if inputs_of(arguments) is None:
        return stock(**arguments)  # which says what is missing
    if not mixers.has_attention:
        arguments |= {name: outer[name] for name in _DESCRIBING if name in outer and arguments.get(name) is None}
    elif (implementation := attention_implementation(decoder.config)) != NAME:
        raise ValueError(f"this model is patched, but its config now asks for {implementation}; patch it again")
    if getattr(state.info.model, "use_kernels", False):
        raise ValueError("this model is patched, but use_kernels has since replaced its layers; patch it again")
    batch, cache = describe_batch(state, arguments), cache_of(arguments)
    if cache is None and batch.shard is None:
        refuse_crossing_labels(batch.documents, arguments.get("input_ids"))
    arguments = {name: value for name, value in arguments.items() if name not in _NOT_HANDED_ON}
    if arguments.get("position_ids") is None:
        arguments["position_ids"] = batch.position_ids

    if cache is None or batch.documents.real.shape[1] > 1:  # the search would slow every decoding step
        fuse_lora(decoder)  # adapters may have been added since `patch`
        fuse_expert_lora(decoder)
    checkpointed = state.checkpointed_layers() if torch.is_grad_enabled() and cache is None else []
    shard = batch.shard  # of the batch as it was given
    moved: RightPadding | Sharing | None = None
    if cache is None and not _returns_cache(state, arguments, batch, bool(checkpointed)):
        arguments["use_cache"] = False
        input_ids = outer.get("input_ids") if arguments.get("input_ids") is None else arguments["input_ids"]
        if mixers.out_of_reach and arguments.get("attention_mask") is not None:
            if moved := RightPadding.if_needed(batch.documents.real, mixers.out_of_reach):
                arguments = moved.arguments(arguments)
                batch = describe_batch(state, arguments)
        elif moved := Sharing.if_it_pays(state, arguments, batch, input_ids):
            arguments, batch = moved.arguments, moved.batch
        recurrence = Recurrence(batch.segments) if mixers.recurrent else None
        key_blocks = None if mixers.index_block_size is None else KeyBlocks(batch.segments, mixers.index_block_size)
        plan = _plan(state, batch, checkpointed)
        batch = dataclasses.replace(batch, plan=plan, recurrence=recurrence, key_blocks=key_blocks)
    elif mixers.index_block_size is not None:  # given these, transformers lays an indexer's keys out for no cache
        arguments = {name: value for name, value in arguments.items() if not name.startswith("cu_seq_lens")}

    watched = mixers.mixing_layers
    with growing_in_place(cache), implicit_state.decoder_pass(state.info, batch, checkpointed, watched) as observed:
        output = stock(**arguments, **{BATCH_KEYWORD: batch})

    if observed.mixer_calls == 0:
        raise NotImplementedError(
            f"{type(decoder).__name__} does not hand its keyword arguments to transformers' attention interface"
        )
    if observed.layers_without_mixer:
        if batch.shard is not None:
            raise NotImplementedError("sequence parallelism cannot run a model that has layers without attention")
        refuse_packing("layers without attention", batch.documents)
    if moved is not None:
        output = moved.undo(output)
    if shard is not None and getattr(output, "router_logits", None):  # the router's loss is over the whole batch
        output.router_logits = tuple(map(shard.sequence.whole, output.router_logits))
    return output


def _returns_cache(state: PatchState, arguments: dict[str, Any], batch: BatchContext, checkpoints: bool) -> bool:
    """Return whether a call that was given no cache is to make one: if it wants one, and one can hold its batch."""
    asked, documents = arguments.get("use_cache"), batch.documents
    if batch.shard is not None or not (getattr(state.info.config, "use_cache", False) if asked is None else asked):
        return False
    if checkpoints:
        reason = "a checkpointed forward returns no KV cache; to get one, use eval() or torch.no_grad()"
    elif batch.has_branches:
        reason = "a batch with branches returns no KV cache"
    elif state.mixers.recurrent and (documents.is_packed() or has_gaps(documents.real)):
        reason = "a cache has one recurrent state for each row, so packed rows, and padding inside a row, return none"
    elif state.mixers.index_block_size is not None and documents.is_packed():
        reason = "a cache holds an indexer's keys for one document in each row, so packed rows return none"
    else:
        return True
    if asked:
        say_once(reason)
    return False


def _plan(state: PatchState, batch: BatchContext, layers: list[nn.Module]) -> LayerPlan:
    """Return the run's plan, with as many of `layers` offloaded as the user asks for or as this batch needs."""
    plan, offload, real = state.options.plan, state.options.offload_activations, batch.documents.real
    if offload:
        return plan._replace(offloaded=len(layers))
    if offload is None and layers:
        plan = offloading_as_needed(state.info, plan, layers, real.numel(), real.device)
        if plan != state.options.plan:
            say_once("activations do not all fit on the GPU; some wait in pinned host memory")
    return plan
