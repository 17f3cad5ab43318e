"""What longctx uses of DeepSpeed beyond its public interface. DeepSpeed is optional, so it is imported on use."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def is_zero3_parameter(parameter: object) -> bool:
    """Return whether ZeRO-3 has partitioned a parameter, without importing DeepSpeed."""
    return hasattr(parameter, "ds_id")


def skip_shared_memory_op() -> None:
    """Keep DeepSpeed on a CPU from compiling, for a minute, an all-reduce that only inference uses.

    Remove this when DeepSpeed builds that op on first use.
    """
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def forget_process_group() -> None:
    """Make DeepSpeed drop its copy of a default process group that has been destroyed.

    Remove this when `deepspeed.comm.destroy_process_group` does so.
    """
    if "deepspeed" in sys.modules:
        import deepspeed

        deepspeed.comm.comm.cdb = None
        deepspeed.utils.groups._WORLD_GROUP = None


def zero3_master_shards(engine: DeepSpeedEngine) -> list[tuple[Tensor, torch.optim.Optimizer]]:
    """Return this rank's flat float32 weights under ZeRO-3, each with the optimizer that steps it.

    Remove this when `safe_set_local_optimizer_state` works before the first step.
    """
    zero = engine.optimizer
    return [(flat, zero._sub_group_optimizer(index)) for index, flat in enumerate(zero.fp32_partitioned_groups_flat)]


def link_optimizer_state(engine: DeepSpeedEngine) -> None:
    """Link each weight to its slice of the flat optimizer state, for the `safe_get_*` functions under ZeRO-1 and 2.

    DeepSpeed does so once, after it has stepped its first parameter group, and so misses the others. Remove this when
    it links every group.
    """
    engine.optimizer._hp_optimizer_states_linked = False
    engine.optimizer._lazy_init_hp_params_optimizer_state()
