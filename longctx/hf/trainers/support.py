"""Which trainers and settings `patch_trainer` can make exact, and the reason for each that it cannot."""

from collections.abc import Iterator

from torch import nn
from transformers import Trainer

from longctx.hf.model_info import ModelInfo

_TOKEN_TRAINERS = ("SFTTrainer", "DPOTrainer", "KTOTrainer", "GRPOTrainer")
_UNSHARDED_TRAINERS = ("RewardTrainer", "DistillationTrainer")  # they read hidden states, and need only `patch`


def trl_name(trainer: Trainer) -> str | None:
    """Return the name of the TRL trainer that this is or derives from, or None if it is not one of TRL's."""
    for kind in type(trainer).__mro__:
        if kind.__module__.startswith("trl."):
            return kind.__name__ if kind.__module__.startswith("trl.trainer.") else f"experimental {kind.__name__}"
    return None


def predicts_tokens(trainer: Trainer) -> bool:
    """Return whether the trainer's loss comes from what its model's forward predicts for each token."""
    return trl_name(trainer) in (None, *_TOKEN_TRAINERS) and ModelInfo.of(trainer.model).head is not None


def models_of(trainer: Trainer) -> list[nn.Module]:
    """Return the model that trains, then its reference or its teachers. Reward models are not among them."""
    others = getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()
    return [trainer.model, *(model for model in others if model is not None)]


def check_supported(trainer: Trainer, sequence_parallel_size: int) -> None:
    """Raise NotImplementedError, with the trainer's name and the reason, if it cannot be made exact."""
    if not isinstance(trainer, Trainer):
        raise TypeError(f"patch_trainer takes a transformers Trainer or one of TRL's, not a {type(trainer).__name__}")
    if isinstance(sequence_parallel_size, bool) or not isinstance(sequence_parallel_size, int):
        raise TypeError(f"sequence_parallel_size must be an integer, not {sequence_parallel_size!r}")
    if reason := next(_reasons_against(trainer), None):
        raise NotImplementedError(f"longctx cannot patch this {type(trainer).__name__}: {reason}")
    if sequence_parallel_size > 1 and (reason := next(_reasons_against_sharding(trainer), None)):
        raise NotImplementedError(f"longctx cannot give this {type(trainer).__name__} sequence parallelism: {reason}")
    processes = trainer.accelerator.num_processes
    if sequence_parallel_size < 1 or processes % sequence_parallel_size:
        raise ValueError(
            f"sequence_parallel_size {sequence_parallel_size} must divide the trainer's number of processes, which is "
            f"{processes}. Start them with torchrun or accelerate launch, and on a CPU set use_cpu=True"
        )


def _reasons_against(trainer: Trainer) -> Iterator[str]:
    args, accelerator = trainer.args, trainer.accelerator
    if (name := trl_name(trainer)) not in (None, *_TOKEN_TRAINERS, *_UNSHARDED_TRAINERS):
        yield f"it does not know TRL's {name}, only {', '.join(_TOKEN_TRAINERS + _UNSHARDED_TRAINERS)}"
    if trainer.model_init is not None:
        yield "model_init builds another model when training starts; pass the model itself"
    if args.use_liger_kernel:
        yield "use_liger_kernel would replace the layers and the loss that longctx fuses; leave it off"
    if args.n_gpu > 1:
        yield "it would use nn.DataParallel; start one process for each GPU, with torchrun or accelerate launch"
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        yield "it has tensor, context or sequence parallelism of its own; use sequence_parallel_size instead"
    if trainer.is_fsdp_enabled and accelerator.state.fsdp_plugin.fsdp_version != 2:
        yield "it uses the first version of FSDP; use FSDP2"


def _reasons_against_sharding(trainer: Trainer) -> Iterator[str]:
    if not predicts_tokens(trainer):
        yield "its loss is computed from hidden states, not from each token's prediction"
    if getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False):
        yield "PEFT's prompt or prefix tuning puts virtual tokens before each row"
    if trainer.neftune_noise_alpha:
        yield "neftune_noise_alpha scales its noise by a row's length, which a shard does not show"
    if trainer.args.train_sampling_strategy == "batch_rebalance":
        yield "train_sampling_strategy 'batch_rebalance' gives every rank other rows"
    if getattr(trainer, "use_vllm", False):
        if trainer.tools or trainer.environment_factories or trainer.rollout_func:
            yield "with use_vllm, it cannot share the turns of tools, environment_factory or rollout_func among ranks"
        if trainer.vllm_generation.return_sampling_mask:
            yield "vLLM's sampling masks cannot be sharded; turn off top_k, top_p and min_p, or the correction for them"
