"""The settings with which a trainer on gloo ranks uses each engine."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState


@contextlib.contextmanager
def engine_settings(engine):
    on_gpu = torch.cuda.is_available() and dist.is_initialized()  # the oracle runs on the CPU
    settings = {"ddp_backend": "gloo", "use_cpu": not on_gpu} if dist.is_initialized() else {}
    if engine.startswith("zero"):
        from longctx._compat.deepspeed import skip_shared_memory_op

        skip_shared_memory_op()
        automatic = ("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps")
        zero = {"stage": int(engine[-1]), "stage3_param_persistence_threshold": 0}
        zero |= dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 10_000)
        config = dict.fromkeys((*automatic, "gradient_clipping"), "auto") | {"zero_optimization": zero}
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        PartialState(backend="gloo")  # TrainingArguments names no backend to DeepSpeed, so each rank would train alone
        yield settings | {"deepspeed": config, "use_cpu": False, "accelerator_config": {"use_configured_state": True}}
    elif engine == "fsdp" and on_gpu:
        yield settings | {"fsdp": True, "fsdp_config": {"version": 2}}
    elif engine == "fsdp":
        with mock.patch("transformers.trainer.Accelerator", _fsdp2_accelerator):
            yield settings
    else:
        yield settings


def _fsdp2_accelerator(**arguments):
    """On a CPU accelerate turns FSDP2 into DDP, though all that it does for FSDP2 works there."""
    accelerator = Accelerator(**arguments)
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    return accelerator
