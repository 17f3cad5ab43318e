"""The forward of a patched text decoder. Trainers may call it directly, so all but the loss is set up here."""

from typing import Any

import torch
from transformers import PreTrainedModel

from longctx._compat.transformers import attention_implementation
from longctx.hf import implicit_state
from longctx.hf.batch.context import BATCH_KEYWORD
from longctx.hf.batch.padding import RightPadding
from longctx.hf.describing import cache_of, describe_batch, inputs_of
from longctx.hf.kv_cache import growing_in_place
from longctx.hf.layers.lora import fuse_lora
from longctx.hf.mixers.attention_function import NAME
from longctx.hf.mixers.finding import refuse_packing
from longctx.hf.overrides import Forward, by_name
from longctx.hf.state import PatchState
from longctx_kernels.runtime import say_once


@torch.compiler.disable
def decoder_forward(state: PatchState, decoder: PreTrainedModel, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """Run the stock forward with the batch's context among its arguments, and check what that pass showed."""
    arguments = by_name(decoder, args, kwargs)
    if inputs_of(arguments) is None:
        return stock(**arguments)  # which says what is missing
    if (implementation := attention_implementation(decoder.config)) != NAME:
        raise ValueError(f"this model is patched, but its config now asks for {implementation}; patch it again")
    batch, cache = describe_batch(state, arguments), cache_of(arguments)
    arguments.pop(BATCH_KEYWORD, None)
    arguments.pop("logits_to_keep", None)  # some decoders would drop queries by it, after the spans are built
    if arguments.get("position_ids") is None:
        arguments["position_ids"] = batch.position_ids

    checkpointed = []
    if torch.is_grad_enabled() and cache is None:
        fuse_lora(decoder)  # adapters may have been added since `patch`
        checkpointed = state.checkpointed_layers()
    if checkpointed and arguments.get("use_cache") and batch.shard is None:
        say_once("a checkpointed forward returns no KV cache; to get one, use eval() or torch.no_grad()")
    if checkpointed or batch.shard is not None:
        arguments["use_cache"] = False

    moved, has_mask = None, arguments.get("attention_mask") is not None
    if state.mixers.counting_padding and has_mask and cache is None and not _returns_cache(decoder, arguments):
        moved = RightPadding.if_needed(batch.documents.real, state.mixers.counting_padding)
    if moved is not None:
        arguments = moved.arguments(arguments)
        batch = describe_batch(state, arguments)

    with growing_in_place(cache), implicit_state.decoder_pass(state.info, batch, checkpointed) as observed:
        output = stock(**arguments, **{BATCH_KEYWORD: batch})

    if observed.attention_calls == 0:
        raise NotImplementedError(
            f"{type(decoder).__name__} does not hand its keyword arguments to transformers' attention interface"
        )
    if observed.layers_without_attention:
        if batch.shard is not None:
            raise NotImplementedError("sequence parallelism cannot run a model that has layers without attention")
        refuse_packing("layers without attention", batch.documents)
    if batch.shard is not None and getattr(output, "router_logits", None):  # the router's loss is over the whole batch
        output.router_logits = tuple(map(batch.shard.sequence.whole, output.router_logits))
    return output if moved is None else moved.undo(output)


def _returns_cache(decoder: PreTrainedModel, arguments: dict[str, Any]) -> bool:
    asked = arguments.get("use_cache")
    return bool(getattr(decoder.config, "use_cache", False) if asked is None else asked)
