"""DeepSpeed's ZeRO, stages 1 to 3. It keeps the float32 copies of the weights itself."""

import contextlib
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from longctx.hf.loading import load_weights, make_trainable, patch_for_training
from longctx.train.engines.base import Engine
from longctx.train.settings import deepspeed_settings


class Zero(Engine):
    def _load(self) -> Any:
        import deepspeed

        deepspeed.init_distributed(dist.get_backend())
        self._settings = deepspeed_settings(self.recipe, self.world.size)
        # While this lives, transformers builds models already partitioned if the stage is 3.
        partitioning = HfDeepSpeedConfig(self._settings)
        placement = {} if partitioning.is_zero3() else {"device_map": {"": self.world.device}}
        model = make_trainable(load_weights(self.recipe, self.config, **placement), self.recipe)
        return patch_for_training(model, self.recipe)

    def _wrap(self) -> Any:
        import deepspeed

        return deepspeed.initialize(model=self.model, optimizer=self.optimizer, config=self._settings)[0]

    def _micro_step(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        self._wrapped.set_gradient_accumulation_boundary(last)  # an epoch's last step may be short
        return contextlib.nullcontext()

    def _backward(self, loss: Tensor) -> None:
        self._wrapped.backward(loss, scale_wrt_gas=False)

    def _update(self) -> float:
        self._wrapped.step()
        norm = self._wrapped.get_global_grad_norm()
        return float("nan") if norm is None or norm < 0 else float(norm)  # its ways to say that it overflowed

    def _whole(self, parameter: nn.Parameter) -> Tensor:
        import deepspeed

        if parameter.requires_grad:
            return deepspeed.utils.safe_get_full_fp32_param(parameter)
        with deepspeed.zero.GatheredParameters(parameter):
            return parameter.detach().clone()
