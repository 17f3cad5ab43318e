"""Keeping a model's RoPE tables right: float32 frequencies, chosen for each document where length matters."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel

from longctx._compat.torch import buffer_slots
from longctx.hf import implicit_state
from longctx.hf.batch.documents import Documents, text_positions
from longctx.hf.overrides import Forward, override
from longctx_kernels.runtime import say_once


def rope_parameter_sets(config: PreTrainedConfig) -> dict[str | None, dict[str, Any]]:
    """Return the config's own RoPE dicts by layer type, or under None if one serves all layers."""
    parameters = getattr(config, "rope_parameters", None) or {}
    nested: dict[str | None, dict[str, Any]] = {k: v for k, v in parameters.items() if isinstance(v, dict)}
    return nested or ({None: parameters} if parameters else {})


def length_dependent_from(config: PreTrainedConfig) -> int | None:
    """Return the length beyond which the frequencies depend on the length, if they ever do."""
    limits = []
    for parameters in rope_parameter_sets(config).values():
        if parameters.get("rope_type") == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
        elif "dynamic" in parameters.get("rope_type", ""):
            limits.append(config.max_position_embeddings)
    return min(limits, default=None)


def refuse_length_dependent_rope(config: PreTrainedConfig, documents: Documents, position_ids: Tensor) -> None:
    """Raise if one packed document's length would choose the frequencies for the others."""
    limit = length_dependent_from(config)
    if limit is not None and documents.is_packed() and text_positions(position_ids).max() >= limit:
        raise NotImplementedError(
            f"this model's RoPE (longrope or dynamic) changes beyond {limit} tokens, so a long document would "
            "change those packed beside it; use longctx.patch(model), which chooses for each document"
        )


def can_choose_per_document(decoder: PreTrainedModel) -> bool:
    """Return whether RoPE depends on the length, and the decoder computes it once for all layers."""
    return length_dependent_from(decoder.config) is not None and any(map(_is_rotary, decoder.children()))


def keep_exact(model: PreTrainedModel, decoder: PreTrainedModel) -> None:
    """Replace the forward of each of a decoder's rotary embeddings."""
    for module in filter(_is_rotary, decoder.modules()):
        override(module, _per_document_forward if module in decoder.children() else _forward)
    if can_choose_per_document(decoder) and hasattr(model, "generate"):
        override(model, _generate, "generate")


def _is_rotary(module: nn.Module) -> bool:
    return hasattr(module, "config") and any(name.endswith("inv_freq") for name in buffer_slots(module))


def _generate(_model: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """Generate with transformers' one choice of frequencies for the batch, on which its handling of the cache rests."""
    with implicit_state.generating():
        return stock(*args, **kwargs)


def _forward(rotary: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    _undo_rounding(rotary)
    return stock(*args, **kwargs)


def _per_document_forward(rotary: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """Return tables in which each token has the frequencies that its document would have alone."""
    _undo_rounding(rotary)
    batch = implicit_state.current_batch()
    lengths = None if batch is None else batch.rope_lengths
    if lengths is None or (limit := length_dependent_from(rotary.config)) is None:
        return stock(*args, **kwargs)
    x, *rest = args
    position_ids = kwargs.pop("position_ids") if "position_ids" in kwargs else rest.pop(0)
    if position_ids.ndim != 2:
        raise NotImplementedError("longctx cannot choose length-dependent RoPE for multimodal position_ids")

    def tables(selected: Tensor, length: int) -> list[Tensor]:
        # With RoPE by layer type, transformers 5.17 fails on finding LongRoPE's own cached frequencies.
        for name in [name for name in vars(rotary) if name.endswith("attention_long_inv_freq")]:
            delattr(rotary, name)
        # One more position tells RoPE the length, which a shard of the document does not show.
        positions = functional.pad(position_ids * selected, (0, 1), value=length - 1)
        return [table[:, :-1] for table in stock(x, positions, *rest, **kwargs)]

    # Shortest first: dynamic RoPE starts afresh at a short length, and from there only ever grows.
    tables(lengths < 0, 1)
    cos, sin = tables((lengths > 0) & (lengths <= limit), 1)
    for length in lengths[lengths > limit].unique().tolist():
        selected = lengths == length
        own_cos, own_sin = tables(selected, length)
        cos, sin = own_cos.where(selected[..., None], cos), own_sin.where(selected[..., None], sin)
    tables(lengths < 0, 1)  # DDP would hand the grown frequencies to ranks that do not know to reset them
    return cos, sin


def _undo_rounding(rotary: nn.Module) -> None:
    """Rebuild frequencies that `model.to(torch.bfloat16)` has rounded, which shifts far positions by whole radians."""
    rounded = [name for name, t in buffer_slots(rotary).items() if name.endswith("inv_freq") and t.element_size() < 4]
    if rounded:
        say_once("the model's RoPE frequencies were cast to 16 bits; they are rebuilt in float32 from its config")
        fresh = type(rotary)(rotary.config)
        for name in rounded:
            buffer_slots(rotary)[name] = fresh.get_buffer(name).to(buffer_slots(rotary)[name].device)
