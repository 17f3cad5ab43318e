"""One way to take a step on each of PyTorch's DDP and FSDP2 and DeepSpeed's ZeRO."""

from longctx.config import Recipe
from longctx.training.engines.base import Engine
from longctx.training.engines.ddp import Ddp
from longctx.training.engines.fsdp import Fsdp
from longctx.training.engines.low_bit import LowBit
from longctx.training.engines.zero import Zero

__all__ = ["Ddp", "Engine", "Fsdp", "engine_class"]


def engine_class(recipe: Recipe) -> type[Engine]:
    if recipe.optim == "adamw_torch_8bit":
        return LowBit
    return {"ddp": Ddp, "fsdp": Fsdp}.get(str(recipe.engine), Zero)
