"""What becomes of each key of TRL's SFT and DPO scripts, and of transformers' `TrainingArguments`.

A key that is not a recipe's own is in one of four tables. Older releases' keys are here too, as recipes outlive them.
"""

from typing import NamedTuple


class Refusal(NamedTuple):
    reason: str
    harmless: tuple[object, ...] = (False,)  # the values, besides null, that ask for what longctx does anyway
    needs: str | None = None  # a key without which this one does nothing


RENAMED = {
    "max_seq_length": "max_length",
    "chat_template_path": "chat_template",
    "dataset_streaming": "streaming",
    "evaluation_strategy": "eval_strategy",
    "hub_model_revision": "hub_revision",
}

# `trl` and `trl_data` give these their meaning.
TRANSLATED = (
    "dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split", "dataset_text_field", "datasets",
    "dataset_mixture", "dataset_mixer", "dataset_splits", "model_init_kwargs", "torch_dtype", "bf16", "use_peft",
    "disable_dropout", "rpo_alpha", "truncation_mode", "fsdp", "accelerator_config", "use_cpu", "no_cuda",
)  # fmt: skip

# These do not change the trained model, beyond rounding.
NO_EFFECT = (
    # Speed and memory, which longctx plans itself.
    "attn_implementation", "use_liger_kernel", "liger_kernel_config", "use_liger", "use_liger_loss", "use_cache",
    "gradient_checkpointing", "gradient_checkpointing_kwargs", "activation_checkpointing", "activation_offloading",
    "activation_checkpointing_kwargs", "torch_compile", "torch_compile_backend", "torch_compile_mode", "tf32",
    "torch_empty_cache_steps", "bnb_4bit_quant_storage", "precompute_ref_log_probs", "precompute_ref_batch_size",
    # Reading and batching. Rows are always shuffled, and padding reaches neither attention nor the loss.
    "dataset_num_proc", "dataset_kwargs", "shuffle_dataset", "padding_free", "pad_to_multiple_of", "pad_token",
    "eval_packing", "remove_unused_columns", "label_names", "length_column_name", "dataloader_num_workers",
    "dataloader_pin_memory", "dataloader_persistent_workers", "dataloader_prefetch_factor", "dataloader_in_order",
    "dataloader_multiprocessing_context",
    # Communication.
    "ddp_backend", "ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph",
    "ignore_bias_buffers", "local_rank", "fsdp_config",
    # Logs. Every step is logged.
    "logging_strategy", "logging_steps", "logging_first_step", "logging_dir", "logging_nan_inf_filter", "log_level",
    "log_level_replica", "log_on_each_node", "disable_tqdm", "include_num_input_tokens_seen", "skip_memory_metrics",
    "include_tokens_per_second", "debug", "trackio_space_id", "trackio_bucket_id", "trackio_static_space_id",
    # Evaluation, saving and uploading.
    "do_train", "do_eval", "do_predict", "per_device_eval_batch_size", "eval_accumulation_steps", "eval_delay",
    "eval_on_start", "eval_do_concat_batches", "eval_use_gather_object", "prediction_loss_only", "batch_eval_metrics",
    "include_for_metrics", "bf16_full_eval", "fp16_full_eval", "metric_for_best_model", "greater_is_better",
    "save_only_model", "save_safetensors", "save_on_each_node", "enable_jit_checkpoint", "hub_strategy",
    "hub_always_push", "restore_callback_states_from_checkpoint",
    # Settings of what is refused below.
    "f_alpha_divergence_coef", "discopop_tau", "ref_model_mixup_alpha", "ref_model_sync_steps",
)  # fmt: skip

_OPTIMIZERS = "the optimizers are AdamW and SGD, with no further settings"
_ORDER = "rows are drawn at random; packing: true saves the padding"
_OTHER_TRAINER = Refusal("the objectives are sft and dpo; longctx.patch_trainer runs TRL's other trainers", ())
_OTHER_DPO = "DPO has only the sigmoid and IPO losses, and an SFT term; longctx.patch_trainer runs TRL's own trainer"

REFUSED = {
    "fp16": Refusal("float16 needs loss scaling, which longctx does not do; write bf16: true"),
    "load_in_8bit": Refusal("a frozen base is held in 16 or 4 bits; write load_in_4bit: true"),
    "bnb_4bit_quant_type": Refusal("4-bit weights are always NF4", ("nf4",), "load_in_4bit"),
    "use_bnb_nested_quant": Refusal("the scales of 4-bit weights are always quantized too", (True,), "load_in_4bit"),
    "lora_task_type": Refusal("longctx trains causal language models", ("CAUSAL_LM",)),
    "optim_args": Refusal(_OPTIMIZERS),
    "optim_target_modules": Refusal(_OPTIMIZERS),
    "average_tokens_across_devices": Refusal("the loss is always the mean over a step's targets on all ranks", (True,)),
    "label_smoothing_factor": Refusal("the loss is plain cross-entropy"),
    "neftune_noise_alpha": Refusal("longctx adds no noise to the embeddings"),
    "router_aux_loss_coef": Refusal("set it, with output_router_logits, in the model's config.json", ()),
    "auto_find_batch_size": Refusal("the batch never changes by itself; `longctx plan` shows what fits"),
    "load_best_model_at_end": Refusal("final/ is the last step's model; `longctx export` writes any checkpoint's"),
    "ignore_data_skip": Refusal("a resumed run always goes on with the row at which it stopped"),
    "full_determinism": Refusal("the kernels' sums on a GPU have no fixed order"),
    "dataloader_drop_last": Refusal("the last step of an epoch takes the rows that are left"),
    "train_sampling_strategy": Refusal(_ORDER, ("random",)),
    "group_by_length": Refusal(_ORDER),
    "packing_strategy": Refusal("documents are packed whole, by best fit, as with bfd", ("bfd", "ffd"), "packing"),
    "parallelism_config": Refusal("write sequence_parallel_size and engine"),
    "hub_token": Refusal("a recipe is saved with its run, so it holds no secret; set HF_TOKEN, or `hf auth login`"),
    "env": Refusal("a recipe sets no environment variables; set them in your shell"),
    "max_completion_length": Refusal("only max_prompt_length and max_length shorten a pair"),
    "label_smoothing": Refusal(_OTHER_DPO),
    "ld_alpha": Refusal(_OTHER_DPO, (1,)),
    "f_divergence_type": Refusal(_OTHER_DPO, ("reverse_kl",)),
    "use_weighting": Refusal(_OTHER_DPO),
    "reference_free": Refusal(_OTHER_DPO),
    "sync_ref_model": Refusal("the reference is always the model that the run starts from"),
    **dict.fromkeys(
        ("num_generations", "reward_funcs", "desirable_weight", "undesirable_weight", "cpo_alpha", "simpo_gamma"),
        _OTHER_TRAINER,
    ),
}

# Values of the recipe's own keys that transformers or TRL take, and longctx does not.
_8_BITS = "longctx's 8-bit AdamW is torchao's, which rounds differently; write optim: adamw_torch_8bit"
_NEEDS_METRIC = "the learning rate depends only on the step, so that a run resumes exactly"
REFUSED_VALUES = {
    "optim": dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_4bit"), _8_BITS),
    "lr_scheduler_type": dict.fromkeys(("reduce_lr_on_plateau", "greedy"), _NEEDS_METRIC),
    "save_strategy": {"best": "checkpoints are saved by steps or by epoch"},
    "dtype": {"float16": REFUSED["fp16"].reason},
    "loss_type": {"dft": "the loss of SFT is plain cross-entropy; longctx.patch_trainer runs TRL's own trainer"},
}
# Other spellings of values. None stands for longctx's default.
SAME_VALUES: dict[str, dict[str | None, str | None]] = {
    "optim": {"paged_adamw_32bit": "adamw_torch_fused"},  # paging moves the state, and changes no arithmetic
    "max_steps": {"-1": None},
    "dtype": {"auto": None},
    "model_revision": {"main": None},
    "loss_type": {"nll": None, "chunked_nll": None},
    "save_strategy": {"false": "no"},
    "eval_strategy": {"false": "no"},
    **{name: {None: None} for name in ("output_dir", "lora_target_modules", "completion_only_loss")},
    **{name: {None: None} for name in ("hub_private_repo", "warmup_ratio")},
}

# Keys that only a DPO recipe has. TRL's recipes leave the objective to the script that runs them.
DPO_KEYS = (
    "beta", "loss_type", "loss_weights", "max_prompt_length", "disable_dropout", "precompute_ref_log_probs",
    "rpo_alpha", "label_smoothing", "sync_ref_model", "f_divergence_type",
)  # fmt: skip

# TRL's defaults, where they are not longctx's.
DEFAULTS = {
    "max_length": "1024", "overlong": "truncate", "packing": "false", "per_device_train_batch_size": "8",
    "num_train_epochs": "3", "save_steps": "500", "save_total_limit": "null",
}  # fmt: skip
OBJECTIVE_DEFAULTS = {
    "sft": {"learning_rate": "2e-5", "assistant_only_loss": "false"},
    "dpo": {"learning_rate": "1e-6", "max_length_counts": "longer_answer"},
}
# Without names, PEFT chooses the layers by the model's family. For Llama, Qwen, Mistral and Gemma it takes these.
LORA_DEFAULTS = {"lora_alpha": "32", "lora_dropout": "0.05", "lora_target_modules": "q_proj,v_proj"}
LORA_R, LOGGING_STEPS = "16", "10"

TRL_KEYS = (*RENAMED, *TRANSLATED, *NO_EFFECT, *REFUSED)
