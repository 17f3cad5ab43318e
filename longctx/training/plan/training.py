"""The plan as `longctx train` uses it. On a CPU there is none, unless gpu_memory_gib asks for one."""

import torch
from torch import nn

from longctx.config import Recipe
from longctx.memory.capacity import GIB, gpu_memory, host_memory
from longctx.memory.layer_plan import LayerPlan
from longctx.models.spec import ModelSpec
from longctx.training.plan.advice import refuse_unless_it_fits
from longctx.training.plan.fit import as_given, fit, plan_overrides
from longctx.training.plan.hardware import Hardware
from longctx.training.plan.report import describe_layers
from longctx.training.runtime.distributed import DistributedContext


class TrainingPlan:
    def __init__(self, recipe: Recipe, spec: ModelSpec, model: nn.Module) -> None:
        """Refuse a run that could not fit even with its GPUs to itself."""
        self._recipe, self._model, self._overrides = recipe, model, plan_overrides(recipe, model)
        self._hardware = Hardware.of(recipe) if torch.cuda.is_available() or recipe.gpu_memory_gib else None
        if self._hardware:
            refuse_unless_it_fits(recipe, spec, model, fit(recipe, model, self._hardware))

    def for_all_ranks(self, distributed: DistributedContext) -> LayerPlan:
        """Return the plan for the least that any rank has free. Ranks that recompute different layers deadlock."""
        if (local := self._hardware) is None:
            return as_given(self._overrides)
        if distributed.device.type == "cuda":
            # The recipe may name more than there is: a machine sold with 128 GiB has about 126.
            gpu, host = min(local.gpu_bytes, gpu_memory(distributed.device)), min(local.host_bytes, host_memory())
            local = local._replace(gpu_bytes=gpu, host_bytes=host)
        all_ranks = distributed.gather(local)
        least = {name: min(getattr(one, name) for one in all_ranks) for name in ("gpu_bytes", "host_bytes")}
        plan = fit(self._recipe, self._model, all_ranks[0]._replace(**least))
        distributed.print(describe_layers(plan.layers, plan.costs.layers))
        distributed.print(f"The planned peak is {plan.gpu_peak / GIB:.1f} GiB a GPU.")
        return plan.layers
