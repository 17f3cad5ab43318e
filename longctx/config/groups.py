"""The keys of a recipe, in the groups in which `--help` and docs/keys.md show them."""

# ruff: noqa: RUF009 (`key` returns a dataclass field)

from dataclasses import dataclass
from typing import ClassVar, Literal

from longctx.config.keys import key
from longctx.config.sources import Source

FORMAT_VERSION = 1
ALL_VERBS = "train plan data eval check"

ConversationPart = Literal[
    "system", "user", "answers", "reasoning", "text_beside_calls", "tool_calls", "parallel_calls", "arguments",
    "tool_results", "tools",
]  # fmt: skip
Schedule = Literal[
    "linear", "cosine", "constant", "constant_with_warmup", "cosine_with_min_lr", "cosine_warmup_with_min_lr",
    "cosine_with_restarts", "polynomial", "inverse_sqrt", "warmup_stable_decay",
]  # fmt: skip
Strategy = Literal["no", "steps", "epoch"]


@dataclass(frozen=True, kw_only=True)
class Group:
    title: ClassVar[str]
    verbs: ClassVar[str] = "train"  # the commands whose help shows the group's keys


@dataclass(frozen=True, kw_only=True)
class ModelKeys(Group):
    title, verbs = "Model", "train plan eval"

    model_name_or_path: str = key("", "a model's or an adapter's folder, or its name on the Hub", ALL_VERBS)
    model_revision: str | None = key(None, "the model's branch, tag or commit on the Hub; main unless given", ALL_VERBS)
    trust_remote_code: bool = key(False, "allow the model's repository to run its own Python code", ALL_VERBS)
    random_init: bool = key(False, "start from random weights; needs only the model's config.json")
    dtype: Literal["bfloat16", "float32"] | None = key(
        None, "the precision; bfloat16 on a GPU and float32 on a CPU unless given", "train plan eval check"
    )
    fp8_attention: bool = key(False, "run attention in 8 bits, on an H100 or H200; faster, and not exact")
    fp8_linear: bool = key(False, "run the decoder's linear layers in FP8; faster, and not exact")
    attention_backend: Literal["hopper", "cudnn", "triton", "torch"] | None = key(
        None, "insist on one of attention's backends; the fastest unless given", "train eval check"
    )
    share_prefixes: bool = key(True, "compute once what several documents of a batch begin with", "train eval")
    add_tokens: str | list[str] | None = key(None, "new tokens; the embedding grows to hold them", "train plan data")
    add_special_tokens: str | list[str] | None = key(
        None, "new special tokens, such as a chat template's own", "train plan data"
    )


@dataclass(frozen=True, kw_only=True)
class DataKeys(Group):
    title, verbs = "Data", "train data eval"

    dataset: str | Source | list[str | Source] = key("", "files, folders, patterns or names on the Hub")
    max_length: int = key(32768, "tokens in a row", ALL_VERBS, least=2)
    packing: bool = key(True, "fill each row with several documents, which do not see each other", ALL_VERBS)
    overlong: Literal["error", "drop", "truncate"] = key("error", "what to do with a row beyond max_length")
    streaming: bool = key(False, "read, and download, only as much as max_steps needs", "train data")
    columns: dict[str, str] | None = key(None, "your names for the columns, as in {text: body}")
    ignore_columns: list[str] | None = key(None, "columns, and keys of messages, to read the rows without")
    chat_template: str | None = key(None, "a Jinja file or text, or a model to take it from; the model's unless given")
    allow_left_out: list[ConversationPart] | None = key(None, "what the chat template may leave out of every row")
    eos_token: str | None = key(None, "the token that ends a text or a turn; the tokenizer's unless given")
    completion_only_loss: bool = key(True, "train only on the completion of a row that has a prompt")
    assistant_only_loss: bool = key(True, "train only on the assistant's turns of a conversation")
    reasoning_turns: Literal["all", "last"] | None = key(
        None, "whose reasoning is trained, where the template forgets earlier turns'; all unless given"
    )


@dataclass(frozen=True, kw_only=True)
class ObjectiveKeys(Group):
    title, verbs = "Objective", "train eval"

    objective: Literal["sft", "dpo"] = key(
        "sft", "supervised fine-tuning, or direct preference optimization", "train plan data eval"
    )
    beta: float = key(0.1, "how closely DPO keeps the model to its reference", above=0)
    loss_type: list[Literal["sigmoid", "ipo", "sft"]] = key(["sigmoid"], "the terms that DPO's loss adds up")
    loss_weights: list[float] | None = key(None, "the weight of each of loss_type; 1 unless given", least=0)
    max_length_counts: Literal["both_answers", "longer_answer"] = key(
        "both_answers", "what counts towards max_length beside a pair's prompt", "train plan data eval"
    )
    max_prompt_length: int | None = key(
        None, "keep only the last this many tokens of a pair's prompt", "train data eval", least=1
    )


@dataclass(frozen=True, kw_only=True)
class StepKeys(Group):
    title = "Steps"

    max_steps: int | None = key(None, "optimizer steps, through as many epochs as they take", "train data", least=1)
    num_train_epochs: float = key(1.0, "passes over the data, unless max_steps is given", above=0)
    per_device_train_batch_size: int = key(
        1, "rows in one forward pass of a sequence-parallel group", "train plan eval check", least=1
    )
    gradient_accumulation_steps: int = key(1, "forward passes in one optimizer step", "train plan check", least=1)
    seed: int = key(42, "settles new weights, and all else that is random", "train data eval", least=0, below=2**32)
    data_seed: int | None = key(None, "settles the order of rows; seed unless given", least=0, below=2**32)
    split_seed: int | None = key(
        None, "settles which rows are held out or sampled; seed unless given", "train data eval", least=0, below=2**32
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerKeys(Group):
    title = "Optimizer and schedule"

    optim: Literal["adamw_torch", "adamw_torch_fused", "adamw_torch_8bit", "sgd"] = key(
        "adamw_torch_fused", "the optimizer", "train plan"
    )
    learning_rate: float = key(5e-5, "the peak learning rate", least=0)
    lr_scheduler_type: Schedule = key("linear", "transformers' schedule of that name")
    lr_scheduler_kwargs: dict[str, int | float | str] | None = key(None, "its settings, as in {min_lr_rate: 0.1}")
    warmup_steps: float = key(0, "steps of warmup or, below 1, their share of all steps", least=0)
    warmup_ratio: float = key(0.0, "the share of all steps that are warmup", least=0, most=1)
    weight_decay: float = key(0.0, "applies to matrices, not to norms and biases", least=0)
    adam_beta1: float = key(0.9, "how slowly AdamW's mean of the gradient moves", least=0, below=1)
    adam_beta2: float = key(0.999, "the same for its mean of the gradient's square", least=0, below=1)
    adam_epsilon: float = key(1e-8, "what AdamW adds to its denominator", above=0)
    max_grad_norm: float = key(1.0, "clip the gradient to this norm; 0 does not clip", least=0)


@dataclass(frozen=True, kw_only=True)
class LoraKeys(Group):
    title, verbs = "LoRA", "train plan check"

    lora_r: int | None = key(None, "LoRA's rank; without it every weight trains", least=1)
    lora_expert_r: int | None = key(
        None, "LoRA's rank on each of a MoE's experts, at the same scale; lora_r unless given", least=1
    )
    lora_alpha: float | None = key(None, "LoRA's scale times its rank; twice lora_r unless given", above=0)
    lora_dropout: float = key(0.0, "dropout on LoRA's input", least=0, below=1)
    lora_target_modules: str | list[str] = key(
        "all-linear", "the layers that get adapters; all-linear is every projection in the decoder, experts too"
    )
    lora_target_parameters: list[str] | None = key(
        None, "the weights that get adapters, such as experts.down_proj; [] for no experts"
    )
    lora_modules_to_save: str | list[str] | None = key(None, "names of modules that train in full beside LoRA")
    use_rslora: bool = key(False, "rank-stabilized LoRA: scale by lora_alpha over the square root of lora_r")
    use_dora: bool = key(False, "DoRA: train each weight's magnitude apart from its direction")
    load_in_4bit: bool = key(False, "QLoRA: hold the frozen linear layers and experts in 4 bits", "train plan")


@dataclass(frozen=True, kw_only=True)
class RopeKeys(Group):
    title, verbs = "Longer contexts", "train plan eval check"

    rope_type: Literal["default", "linear", "dynamic", "yarn", "llama3", "longrope"] | None = key(
        None, "how to scale RoPE"
    )
    rope_factor: float | None = key(None, "times the unscaled context; what max_length needs unless given", least=1)
    rope_theta: float | None = key(None, "a new base for RoPE's frequencies", above=1)
    rope_long_factor: list[float] | None = key(None, "LongRoPE's divisor of each frequency, fastest first", above=0)


@dataclass(frozen=True, kw_only=True)
class SavingKeys(Group):
    title = "Saving and resuming"

    output_dir: str = key("runs/longctx", "the run's folder; a recipe's file makes it runs/ITS_NAME", "train eval")
    overwrite_output_dir: bool = key(False, "replace an earlier run in output_dir")
    save_final: bool = key(True, "write the trained model to final/", "train plan")
    save_strategy: Strategy | None = key(None, "when to save checkpoints; by save_steps unless given")
    save_steps: int | float | None = key(
        None, "steps between checkpoints, or a share of all; 0 for none; every half hour unless given", least=0
    )
    save_total_limit: int | None = key(2, "checkpoints to keep; null for all", least=1)
    resume_from_checkpoint: bool | str | None = key(
        None, "a checkpoint's folder, or true for output_dir's newest", "train eval"
    )
    allow_recipe_change: bool = key(False, "resume with another learning rate, schedule or reading of data")
    max_runtime: float | None = key(None, "save and exit after the step in which this many seconds are up", above=0)
    format_version: int = key(FORMAT_VERSION, "the version of the recipe format", least=1)


@dataclass(frozen=True, kw_only=True)
class EvaluationKeys(Group):
    title, verbs = "Evaluation", "train eval"

    eval_dataset: str | Source | list[str | Source] | None = key(
        None, "held-out data, given as dataset is", "train data eval"
    )
    test_split_size: float | None = key(
        None, "a share or a number of dataset's rows to hold out", "train data eval", above=0
    )
    eval_strategy: Strategy | None = key(None, "when to evaluate; by eval_steps and at the end unless given", "train")
    eval_steps: int | float | None = key(None, "steps between evaluations, or a share of all", "train", above=0)
    eval_tasks: list[Literal["loss", "needles"]] | None = key(None, "what to evaluate; all that can run unless given")
    needle_lengths: list[int] | None = key(
        None, "tokens in a text; 1/8, 1/4, 1/2 and all of max_length unless given", least=1
    )
    needle_depths: list[float] = key([0.0, 0.25, 0.5, 0.75, 1.0], "where the needle lies, from 0 to 1", least=0, most=1)
    needle_keys: list[int] = key([1, 4], "needles in a text, of which one is asked for", least=1, most=16)
    needle_samples: int = key(2, "texts for each length, depth and number of keys", least=1)


@dataclass(frozen=True, kw_only=True)
class SharingKeys(Group):
    title = "Trackers and the Hub"

    report_to: list[str] | None = key(None, "accelerate's trackers, such as tensorboard, wandb or mlflow; or all")
    run_name: str | None = key(None, "the run's name in the trackers; output_dir's name unless given")
    project: str | None = key(None, "its project in the trackers; longctx unless given")
    push_to_hub: bool = key(False, "upload the trained model, with a model card")
    hub_model_id: str | None = key(None, "the repository to upload to; output_dir's name unless given")
    hub_revision: str | None = key(None, "the branch to upload to; main unless given")
    hub_private_repo: bool = key(True, "upload only to a private repository")


@dataclass(frozen=True, kw_only=True)
class MemoryKeys(Group):
    title, verbs = "Memory", "train plan"

    gpu_memory_gib: float | None = key(None, "the memory of each GPU; detected unless given", above=0)
    host_memory_gib: float | None = key(None, "the memory of each machine; detected unless given", above=0)
    offload_activations: bool | None = key(
        None, "keep activations in host memory; as needed unless given", "train plan check"
    )
    kept_layers: int | None = key(
        None, "layers that recompute nothing; as many as fit unless given", "train plan check", least=0
    )
    recomputed_layers: int | None = key(
        None, "layers that recompute attention too; as needed unless given", "train plan check", least=0
    )
    mlp_tiles: int | None = key(
        None, "parts of a row that the MLP takes in turn; as needed unless given", "train plan check", least=1, most=256
    )


@dataclass(frozen=True, kw_only=True)
class ParallelKeys(Group):
    title, verbs = "Several GPUs", "train plan eval check"

    num_processes: int | None = key(
        None, "processes to start on this machine; under a launcher, those it must start", ALL_VERBS, least=1
    )
    sequence_parallel_size: int = key(1, "processes that share each row", least=1)
    ring_size: int | None = key(None, "how much of sequence_parallel_size the ring takes; chosen unless given", least=1)
    engine: Literal["ddp", "fsdp", "zero1", "zero2", "zero3"] | None = key(
        None, "how weights are shared; ddp, or the launcher's, unless given"
    )
    deepspeed: str | None = key(None, "a DeepSpeed configuration of your own, as a JSON file")
    offload_optimizer: bool | None = key(
        None, "keep the optimizer's state in host memory, and step there", "train plan check"
    )
    offload_parameters: bool | None = key(None, "keep the weights in host memory while they are not in use")
    ddp_timeout: int = key(1800, "seconds that a rank waits for the others within a step", "train eval check", least=1)
