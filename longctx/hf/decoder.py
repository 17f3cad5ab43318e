"""The forward of a patched text decoder. Trainers may call it directly, so all but the loss is set up here."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from longctx.hf.activations import offloading_as_needed
from longctx.hf.batch.documents import Documents
from longctx.hf.batch.masks import padding_of, real_tokens
from longctx.hf.batch.padding import RightPadding
from longctx.hf.kv_cache import growing_in_place
from longctx.hf.layers.fp8 import fp8_paused
from longctx.hf.layers.lora import fuse_lora
from longctx.hf.layers.rope_tables import RotaryForward, length_dependent_from
from longctx.hf.mixers.attention import NAME, ForwardPass
from longctx.hf.mixers.unsupported import refuse_packing
from longctx.hf.overrides import Forward, by_name, replacement_of
from longctx.memory.layer_plan import LayerPlan
from longctx.memory.recompute import Checkpointer
from longctx_kernels.runtime import say_once


def text_decoder(model: Any) -> Any:
    """Return the model's stack of text layers, without its head, or None if it cannot be told.

    `get_decoder` goes by attribute names, and in some families finds the head, or the model with its head.
    """
    decoder = model.get_decoder()
    if isinstance(decoder, PreTrainedModel) and decoder is not model and decoder.get_output_embeddings() is not None:
        return text_decoder(decoder)  # a wrapper around a whole causal LM
    if isinstance(decoder, PreTrainedModel) and (decoder is not model or model.get_output_embeddings() is None):
        return decoder
    backbones = [child for child in model.children() if isinstance(child, PreTrainedModel)]
    return backbones[0] if len(backbones) == 1 else None


def output_head(model: Any) -> Any:
    """Return the module that makes the logits, or None. A wrapper around a whole causal LM may not know of it."""
    head, decoder = model.get_output_embeddings(), model.get_decoder()
    return decoder.get_output_embeddings() if head is None and isinstance(decoder, PreTrainedModel) else head


def decoder_layers(decoder: nn.Module) -> list[Any]:
    return [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]


def given_cache(arguments: dict[str, Any]) -> Any:
    """Return the KV cache among a call's arguments, under either name that transformers has given it."""
    return next((arguments[name] for name in ("past_key_values", "cache") if arguments.get(name) is not None), None)


@dataclass
class DecoderForward:
    layers: list[Any]
    rotary: RotaryForward | None  # if RoPE depends on the length, and the decoder computes it once for all layers
    token_mixers: str | None
    offload: bool | None
    fp8_attention: bool
    attention_backend: str | None
    plan: LayerPlan = field(default_factory=LayerPlan)

    @torch.compiler.disable
    def __call__(self, decoder: Any, stock: Forward, *args: Any, **kwargs: Any) -> Any:
        arguments = by_name(decoder, args, kwargs)
        inputs = arguments["inputs_embeds"] if arguments.get("input_ids") is None else arguments["input_ids"]
        if inputs is None:
            return stock(**arguments)  # which says what is missing
        if (implementation := decoder.config._attn_implementation) != NAME:
            raise ValueError(f"this model is patched, but its config now asks for {implementation}; patch it again")
        shard = arguments.pop("longctx_shard", None)
        arguments.pop("logits_to_keep", None)  # some decoders would drop queries by it, after the spans are built
        cache, mask = given_cache(arguments), arguments.get("attention_mask")
        documents = Documents.find(
            real_tokens(mask, inputs), arguments.get("position_ids"), arguments.get("cu_seq_lens_q")
        )
        if shard is not None:
            self._check_shardable(decoder, cache, mask)
            arguments["use_cache"] = False
        refuse_packing(self.token_mixers, documents)
        if arguments.get("position_ids") is None:
            arguments["position_ids"] = _default_positions(documents, padding_of(mask), cache)

        training = torch.is_grad_enabled() and cache is None
        if training:
            fuse_lora(decoder)  # adapters may have been added since `patch`
        checkpointed = [layer for layer in self.layers if training and layer.training and layer.gradient_checkpointing]
        if checkpointed:
            if arguments.get("use_cache"):
                say_once("a checkpointed forward returns no KV cache; to get one, use eval() or torch.no_grad()")
            arguments["use_cache"] = False
        moved = None
        if self.token_mixers and mask is not None and cache is None and not _returns_cache(decoder, arguments):
            moved = RightPadding.if_needed(documents.real, self.token_mixers)
        if moved is not None:
            arguments = moved.arguments(arguments)
            documents = Documents.find(arguments["attention_mask"], arguments["position_ids"], None)
        fp8 = self.fp8_attention and cache is None  # rounding a whole cache for each new token would gain nothing
        this_pass = ForwardPass(arguments["position_ids"], self.rotary is not None, shard, fp8, self.attention_backend)
        may_matter = shard is not None or documents.real.shape[1] > 1  # hooks would slow every decoding step
        with (
            fp8_paused(cache is not None),
            growing_in_place(cache),
            self._checkpointing(decoder, checkpointed, documents.real),
            self._rope(documents, this_pass),
            self._layers_without_attention(this_pass, may_matter) as without_attention,
        ):
            output = stock(**arguments, longctx_pass=this_pass)

        if this_pass.attention_calls == 0:
            raise NotImplementedError(
                f"{type(decoder).__name__} does not hand its keyword arguments to transformers' attention interface"
            )
        if without_attention:
            refuse_packing("layers without attention", documents)
            if shard is not None:
                raise NotImplementedError("sequence parallelism cannot run a model that has layers without attention")
        if shard is not None and getattr(output, "router_logits", None):  # the router's loss is over the whole batch
            output.router_logits = tuple(map(shard.sequence.whole, output.router_logits))
        return output if moved is None else moved.undo(output)

    def _check_shardable(self, decoder: Any, cache: Any, mask: Any) -> None:
        if self.token_mixers:
            raise NotImplementedError(f"sequence parallelism cannot run a model that has {self.token_mixers}")
        if self.rotary is None and length_dependent_from(decoder.config) is not None:
            raise NotImplementedError("sequence parallelism cannot run length-dependent RoPE that layers compute")
        if cache is not None or padding_of(mask) is not None:
            raise NotImplementedError("a sharded batch takes no KV cache, and its attention_mask goes into `shard`")

    @contextlib.contextmanager
    def _checkpointing(self, decoder: Any, checkpointed: list[Any], real: Tensor) -> Iterator[None]:
        """Install this pass's checkpoint function, or turn checkpointing off for a pass that has no backward.

        It is done for each pass, since Trainer overwrites the function and generate() needs its cache.
        """
        plan = self.plan._replace(offloaded=len(checkpointed)) if self.offload else self.plan
        if self.offload is None and checkpointed:
            plan = offloading_as_needed(decoder, plan, checkpointed, real.numel(), real.device)
            if plan != self.plan:
                say_once("activations do not all fit on the GPU; some wait in pinned host memory")
        checkpointer = Checkpointer(plan, len(checkpointed))
        for layer in checkpointed:
            layer._gradient_checkpointing_func = checkpointer
        modules = [] if checkpointed else [decoder, *(layer for layer in self.layers if layer.training)]
        paused = [module for module in modules if getattr(module, "gradient_checkpointing", False)]
        try:
            for module in paused:
                module.gradient_checkpointing = False
            yield
        finally:
            for module in paused:
                module.gradient_checkpointing = True
            for layer in checkpointed:
                layer._gradient_checkpointing_func = checkpoint_alone

    @contextlib.contextmanager
    def _layers_without_attention(self, this_pass: ForwardPass, wanted: bool) -> Iterator[list[nn.Module]]:
        """Yield a list that collects the layers which run without calling attention.

        Counting all calls would not do: layers may be skipped, repeat, or attend twice.
        """
        found: list[nn.Module] = []
        calls_before: list[int] = []

        def leave(layer: nn.Module, *_: Any) -> None:
            if calls_before.pop() == this_pass.attention_calls:
                found.append(layer)

        with contextlib.ExitStack() as hooks:
            for layer in self.layers if wanted else ():
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda *_: calls_before.append(this_pass.attention_calls))
                )
                hooks.enter_context(layer.register_forward_hook(leave))
            yield found

    @contextlib.contextmanager
    def _rope(self, documents: Documents, this_pass: ForwardPass) -> Iterator[None]:
        if self.rotary is None:
            yield
            return
        shard = this_pass.shard
        self.rotary.lengths = documents.lengths(this_pass.position_ids) if shard is None else shard.document_lengths
        try:
            yield
        finally:
            self.rotary.lengths = None


def follow_plan(model: Any, plan: LayerPlan) -> None:
    """Make a patched model follow `plan`. All ranks need the same plan, except for what is offloaded."""
    forward = replacement_of(text_decoder(model))
    assert isinstance(forward, DecoderForward)
    forward.plan = plan


def checkpoint_alone(layer: Forward, *args: Any) -> Any:
    """Checkpoint a layer that is called outside its decoder."""
    return Checkpointer(LayerPlan(), 1)(layer, *args)


def _returns_cache(decoder: Any, arguments: dict[str, Any]) -> bool:
    asked = arguments.get("use_cache")
    return bool(getattr(decoder.config, "use_cache", False) if asked is None else asked)


def _default_positions(documents: Documents, padding: Tensor | None, cache: Any) -> Tensor:
    """Return positions as transformers counts them, but from each document's start and not from its row's."""
    past = 0 if cache is None else cache.get_seq_length()
    if not past:
        return documents.positions()
    positions = past + torch.arange(documents.real.shape[1], device=documents.real.device)[None]
    if padding is not None:
        positions = (positions - padding.to(positions.device).bool().byte().argmax(1, keepdim=True)).clamp(min=0)
    return positions.where(documents.begins.cumsum(1) <= 1, documents.positions())
