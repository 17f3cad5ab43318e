"""One interface to PyTorch's DDP and FSDP2 and to DeepSpeed's ZeRO."""

from longctx.config import Recipe
from longctx.training.engines.base import Engine
from longctx.training.engines.ddp import DdpEngine
from longctx.training.engines.ddp_8bit import Ddp8BitEngine
from longctx.training.engines.fsdp import FsdpEngine
from longctx.training.engines.zero import ZeroEngine

__all__ = ["Ddp8BitEngine", "DdpEngine", "Engine", "FsdpEngine", "ZeroEngine", "engine_class"]


def engine_class(recipe: Recipe) -> type[Engine]:
    """Return the engine that a resolved recipe trains on."""
    if recipe.optim == "adamw_torch_8bit":
        return Ddp8BitEngine
    return {"ddp": DdpEngine, "fsdp": FsdpEngine}.get(str(recipe.engine), ZeroEngine)
