"""Keeping a model's RoPE tables right: float32 frequencies, chosen for each document where length matters."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from longctx.hf.overrides import Forward
from longctx_kernels.runtime import say_once


def rope_parameter_sets(config: Any) -> dict[str | None, dict[str, Any]]:
    """Return the config's own RoPE dicts by layer type, or under None if one serves all layers."""
    parameters = getattr(config, "rope_parameters", None) or {}
    nested: dict[str | None, dict[str, Any]] = {k: v for k, v in parameters.items() if isinstance(v, dict)}
    return nested or ({None: parameters} if parameters else {})


def length_dependent_from(config: Any) -> int | None:
    """Return the length beyond which the frequencies depend on the length, if they ever do."""
    limits = []
    for parameters in rope_parameter_sets(config).values():
        if parameters.get("rope_type") == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
        elif "dynamic" in parameters.get("rope_type", ""):
            limits.append(config.max_position_embeddings)
    return min(limits, default=None)


def is_rotary(module: nn.Module) -> bool:
    return hasattr(module, "config") and any(name.endswith("inv_freq") for name in module._buffers)


class RotaryForward:
    """The forward of a model's rotary embeddings. The decoder sets `lengths` while its own forward lasts."""

    lengths: Tensor | None = None  # of each token's document
    generating = False

    def generate(self, _model: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
        """Run generate() with transformers' one choice of frequencies for the batch, which its cache relies on."""
        self.generating = True
        try:
            return stock(*args, **kwargs)
        finally:
            self.generating = False

    def __call__(self, rotary: Any, stock: Forward, *args: Any, **kwargs: Any) -> Any:
        _undo_rounding(rotary)
        if (
            (lengths := self.lengths) is None
            or self.generating
            or (limit := length_dependent_from(rotary.config)) is None
        ):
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


def _undo_rounding(rotary: Any) -> None:
    """Rebuild frequencies that `model.to(torch.bfloat16)` has rounded, which shifts far positions by whole radians."""
    rounded = [name for name, t in rotary._buffers.items() if name.endswith("inv_freq") and t.element_size() < 4]
    if rounded:
        say_once("the model's RoPE frequencies were cast to 16 bits; they are rebuilt in float32 from its config")
        fresh = type(rotary)(rotary.config)
        for name in rounded:
            rotary._buffers[name] = fresh._buffers[name].to(rotary._buffers[name].device)
