"""What `patch` knows of a model: the one object that its patched forwards share."""

from dataclasses import dataclass, field

from torch import nn

from longctx.hf.mixers.finding import Mixers
from longctx.hf.model_info import ModelInfo
from longctx.memory.layer_plan import LayerPlan


@dataclass(frozen=True, kw_only=True)
class PatchOptions:
    """`patch`'s keywords, and the memory plan that `longctx train` adds to them."""

    offload_activations: bool | None = None
    fp8_attention: bool = False
    fp8_linear: bool = False
    attention_backend: str | None = None
    share_prefixes: bool = True
    plan: LayerPlan = field(default_factory=LayerPlan)  # the same on all ranks, but for what is offloaded


@dataclass(frozen=True)
class PatchState:
    info: ModelInfo
    options: PatchOptions
    mixers: Mixers
    rope_per_document: bool  # whether RoPE depends on the length, and the decoder computes it once for all layers
    originals: list[tuple[object, str, object]]  # the owner, name and former value of each attribute that was set

    def checkpointed_layers(self) -> list[nn.Module]:
        """Return the layers that recompute in a pass that has a backward. A trainer may have turned that off."""
        return [layer for layer in self.info.layers if layer.training and layer.gradient_checkpointing]
