"""The machines that a plan is for: as the recipe gives them, or else as this one is."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

import torch

from longctx.config import Recipe
from longctx.errors import UserError
from longctx.memory.capacity import GIB, GPU_SHARE, HOST_SHARE, host_memory

ASSUMED_GPU, ASSUMED_GIB, USUAL_GPUS_IN_A_MACHINE = "H100", 79.1, 8


class Hardware(NamedTuple):
    gpu_name: str | None  # of the one in this machine
    gpu_bytes: float
    host_bytes: float  # of a machine; infinite if unknown
    ranks: int
    gpus_in_a_machine: int

    @staticmethod
    def of(recipe: Recipe) -> Hardware:
        """Return the run's hardware. A machine without a GPU is not the one it is meant for, and is ignored."""
        name, gpu, host = None, ASSUMED_GIB * GIB, math.inf
        if torch.cuda.is_available():
            properties = torch.cuda.get_device_properties(0)
            name, gpu, host = properties.name, properties.total_memory, host_memory()
        ranks = int(os.environ.get("WORLD_SIZE", 0)) or recipe.num_processes or recipe.sequence_parallel_size
        if ranks % recipe.sequence_parallel_size:
            raise UserError(f"sequence_parallel_size {recipe.sequence_parallel_size} must divide the {ranks} processes")
        return Hardware(
            name,
            gpu if recipe.gpu_memory_gib is None else recipe.gpu_memory_gib * GIB,
            host if recipe.host_memory_gib is None else recipe.host_memory_gib * GIB,
            ranks,
            int(os.environ.get("LOCAL_WORLD_SIZE", max(USUAL_GPUS_IN_A_MACHINE, torch.cuda.device_count()))),
        )

    @property
    def local_ranks(self) -> int:
        return min(self.ranks, self.gpus_in_a_machine)

    @property
    def gpu_room(self) -> float:
        return GPU_SHARE * self.gpu_bytes

    @property
    def host_room(self) -> float:
        return HOST_SHARE * self.host_bytes
