"""The sizes of a model's activations, and how many layers must offload them just now."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from longctx.hf.layers.fusion import RULES
from longctx.hf.mixers.base import TokenMixer
from longctx.hf.mixers.finding import find_mixers
from longctx.hf.mixers.indexed.costs import reused_selection_bytes
from longctx.hf.model_info import LayerShape, ModelInfo
from longctx.memory.capacity import GPU_SHARE, gpu_memory, own_host_room
from longctx.memory.layer_plan import Activations, Costs, LayerPlan, Shares
from longctx.memory.offload import unfilled_bytes
from longctx_kernels.layers.cross_entropy import chunk_rows

# Of the small Gemma 4s' embeddings for each layer: themselves, their gradient and one term of that.
PER_LAYER_INPUT_COPIES = 3
STREAM_GRADIENTS = 3  # of the streams' gates, of their norm, and one term of that


def activation_costs(info: ModelInfo, layers: list[nn.Module], tokens: int, size: int, head_trains: bool) -> Costs:
    """Return the bytes that `tokens` on one GPU take in those `layers`, in a dtype of `size` bytes."""
    mixers = find_mixers(info)
    differ = info.layers_differ_in_size or bool(mixers.recurrent) or mixers.index_block_size is not None
    each_its_own = differ and len(info.shapes) == len(layers)
    modules = layers if each_its_own else itertools.repeat(layers[-1])  # otherwise each counts as the largest
    parts = list(zip(info.shapes, mixers.by_layer, modules, strict=False))[0 if differ else -1 :]
    sizes = [_layer_bytes(*part, tokens, size) for part in parts]
    largest = Shares(*map(max, zip(*sizes, strict=True)))
    shares = tuple(Shares(*(most and own / most for own, most in zip(one, largest, strict=True))) for one in sizes)

    hidden, vocab, streams = info.config.hidden_size, info.config.vocab_size, info.shapes[0].streams
    layer_input, logits = tokens * size * hidden * streams, chunk_rows(tokens, vocab) * vocab * size
    kept = max((mixer.kept_bytes(size) for mixer in mixers.all), key=sum)
    return Costs(
        len(layers),
        input=layer_input,
        **largest._asdict(),
        loss=(3 + STREAM_GRADIENTS * (streams > 1)) * layer_input
        + logits
        + ((4 + size) * vocab * hidden if head_trains else 0),
        unfilled=unfilled_bytes([layer_input, *(tokens * part for part in kept)]),
        shared=tokens * (size * _shared_width(info, layers) + reused_selection_bytes(mixers.all)),
        shares=shares if each_its_own else (),
    )


def offloading_as_needed(
    info: ModelInfo, plan: LayerPlan, layers: list[nn.Module], tokens: int, device: torch.device
) -> LayerPlan:
    """Return `plan`, with more offloaded if the GPU has too little free just now. Ranks may differ in this."""
    if device.type != "cuda":
        return plan
    embedding = info.decoder.get_input_embeddings().weight
    size = (torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else embedding.dtype).itemsize
    costs = activation_costs(info, layers, tokens, size, embedding.requires_grad).with_margin()
    gradients = sum(_local_bytes(p) for p in info.decoder.parameters() if p.requires_grad and p.grad is None)
    costs = dataclasses.replace(costs, layer_gradients=gradients / len(layers))
    room = GPU_SHARE * gpu_memory(device) - torch.cuda.memory_allocated(device)
    if costs.on_gpu(plan) <= room:
        return plan
    needed = costs.least_offloaded(costs.most_offloaded(plan, own_host_room()), room)
    return plan._replace(offloaded=max(plan.offloaded, needed.offloaded))


def _layer_bytes(shape: LayerShape, mixers: Sequence[TokenMixer], layer: nn.Module, tokens: int, size: int) -> Shares:
    """Return the bytes of one layer: its residual stream's, and what its mixers and each fusion rule report."""
    hidden, kept = shape.hidden_size, sum(sum(mixer.kept_bytes(size)) for mixer in mixers)
    residual = Activations(rest=3 * hidden, in_attention=3 * hidden, around_mlp=4.5 * hidden)
    parts = [residual, *(mixer.activations() for mixer in mixers), *(rule.activations(layer, shape) for rule in RULES)]
    total = Activations(*map(sum, zip(*parts, strict=True)))
    if shape.streams > 1:  # the peak may come between the MLP's backward and attention's, in that of the streams' gates
        in_gates = total.around_mlp + STREAM_GRADIENTS * hidden * shape.streams
        total = total._replace(in_attention=max(total.in_attention, in_gates))
    return Shares(tokens * kept, *(tokens * size * values for values in total))


def _shared_width(info: ModelInfo, layers: list[nn.Module]) -> float:
    """Return the values for a token that Gemma 4's layers share: an input for each, and some layers' K and V."""
    width = PER_LAYER_INPUT_COPIES * len(layers) * (getattr(info.config, "hidden_size_per_layer_input", 0) or 0)
    for shape, layer in zip(itertools.cycle(info.shapes), layers):
        if getattr(getattr(layer, "self_attn", None), "store_full_length_kv", False):
            width += 2 * shape.key_width
    return width


def _local_bytes(parameter: nn.Parameter) -> int:
    """Return a parameter's bytes; under FSDP2, those of this rank's shard."""
    return (parameter.to_local() if isinstance(parameter, DTensor) else parameter).nbytes
