"""A recipe: every setting of a run. This module must import quickly, so it never imports torch."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from longctx.errors import UserError

if TYPE_CHECKING:
    import datasets

FORMAT_VERSION = 1
COLUMNS = (
    "text", "messages", "conversations", "tools", "system", "chat_template_kwargs", "prompt", "completion",
    "instruction", "input", "output", "history", "input_ids", "labels", "attention_mask", "position_ids",
    "context", "functions", "loss_mask", "seq_lengths",
)  # fmt: skip

ConversationPart = Literal[
    "system",
    "user",
    "answers",
    "reasoning",
    "text_beside_calls",
    "tool_calls",
    "parallel_calls",
    "arguments",
    "tool_results",
    "tools",
]

T = TypeVar("T")


def _key(default: Any, meaning: str, **bounds: float) -> Any:
    """Return a field with its help text, and its bounds: `least`, `most`, `above` or `below`."""
    metadata = {"help": meaning, **bounds}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata | {"default": " ".join(map(str, default))})
    return field(default=default, metadata=metadata | {"default": default})


@dataclass(frozen=True, kw_only=True)
class Source:
    """An entry of `dataset` that says more than a path."""

    path: str = _key("", "a file, a folder, a pattern, or a name on the Hub")
    subset: str | None = _key(None, "a configuration on the Hub, or a subfolder, or a word in files' names")
    split: str | None = _key(None, "likewise; on the Hub, train unless given")
    revision: str | None = _key(
        None, "a branch, a tag or a commit on the Hub; the newest when the run starts unless given"
    )
    format: Literal["text", "jsonl", "json", "csv", "parquet", "arrow"] | None = _key(None, "whatever the files' names")
    columns: dict[str, str] | None = _key(None, "in place of the recipe's")
    ignore_columns: list[str] | None = _key(None, "in place of the recipe's")
    select_columns: list[str] | None = _key(None, "the only columns to read; all unless given")
    row_share: float | None = _key(None, "take only this share of its rows, drawn at random", above=0, most=1)
    weight: float | None = _key(None, "its share of the tokens, relative to the others'", above=0)
    max_tokens: int | None = _key(None, "stop reading here", least=1)

    def __post_init__(self) -> None:
        _check_keys(self)
        if not self.path:
            raise UserError("a dataset needs a path")


@dataclass(frozen=True, kw_only=True)
class LoadedSource(Source):
    """A dataset that a Python program has passed to `longctx.train`. Its `path` is only its name in messages."""

    rows: "datasets.Dataset | datasets.IterableDataset" = field(repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Every key of a recipe, each of which is also a flag. Making one checks the values and how they combine."""

    model_name_or_path: str = _key("", "a model's or an adapter's folder, or its name on the Hugging Face Hub")
    model_revision: str | None = _key(None, "the model's branch, tag or commit on the Hub; main unless given")
    random_init: bool = _key(False, "start from random weights; needs only the model's config.json")
    dtype: Literal["bfloat16", "float32"] | None = _key(None, "bfloat16 on a GPU and float32 on a CPU unless given")
    fp8_attention: bool = _key(False, "run attention in 8 bits, on an H100 or H200; faster, and not exact")
    fp8_linear: bool = _key(False, "run the decoder's linear layers in torchao's FP8; faster, and not exact")
    attention_backend: Literal["hopper", "cudnn", "triton", "torch"] | None = _key(
        None, "insist on one of attention's backends; the fastest that can run unless given"
    )
    trust_remote_code: bool = _key(False, "allow the model's repository to run its own Python code")
    add_tokens: str | list[str] | None = _key(None, "new tokens for the tokenizer; the embedding grows to hold them")
    add_special_tokens: str | list[str] | None = _key(None, "likewise, as special tokens, such as a template's own")

    dataset: str | Source | list[str | Source] = _key("", "files, folders, patterns or names on the Hub")
    columns: dict[str, str] | None = _key(None, "your names for the columns, as in {text: body}")
    ignore_columns: list[str] | None = _key(None, "columns, and keys of messages, to read the rows without")
    allow_left_out: list[ConversationPart] | None = _key(None, "what the chat template may leave out of every row")
    chat_template: str | None = _key(None, "a Jinja file or text, or a model to take it from; the model's unless given")
    eos_token: str | None = _key(None, "the token that ends a text or a turn; the tokenizer's unless given")
    completion_only_loss: bool = _key(True, "train only on the completion of a row that has a prompt")
    assistant_only_loss: bool = _key(True, "train only on the assistant's turns of a conversation")
    reasoning_turns: Literal["all", "last"] | None = _key(
        None, "whose reasoning is trained, where the template forgets earlier turns'; all unless given"
    )
    streaming: bool = _key(False, "read, and download, only as much as max_steps needs")
    max_length: int = _key(32768, "tokens in a row", least=2)
    packing: bool = _key(True, "fill each row with several documents, which do not see each other")
    overlong: Literal["error", "drop", "truncate"] = _key("error", "what to do with a row beyond max_length")

    objective: Literal["sft", "dpo"] = _key("sft", "supervised fine-tuning, or direct preference optimization")
    beta: float = _key(0.1, "how closely DPO keeps the model to its reference", above=0)
    loss_type: list[Literal["sigmoid", "ipo", "sft"]] = _key(["sigmoid"], "the terms that DPO's loss adds up")
    loss_weights: list[float] | None = _key(None, "the weight of each of loss_type; 1 unless given", least=0)
    max_prompt_length: int | None = _key(None, "keep only this many of a pair's last prompt tokens", least=1)

    output_dir: str = _key("runs/longctx", "where the run is written")
    overwrite_output_dir: bool = _key(False, "replace an earlier run in output_dir")
    save_final: bool = _key(True, "write the trained model to final/")
    save_steps: int | None = _key(None, "steps between checkpoints; 0 for none; every half hour unless given", least=0)
    save_total_limit: int | None = _key(2, "checkpoints to keep; null for all", least=1)
    resume_from_checkpoint: bool | str | None = _key(None, "a checkpoint's folder; output_dir's newest unless given")
    allow_recipe_change: bool = _key(
        False, "resume with another learning rate, schedule, length of run or reading of data"
    )
    max_runtime: float | None = _key(None, "save and exit after the step in which this many seconds are up", above=0)
    seed: int = _key(42, "settles the order of rows, and new weights", least=0, below=2**32)
    data_seed: int | None = _key(None, "settles the order of rows; seed unless given", least=0, below=2**32)
    split_seed: int | None = _key(None, "settles which rows are held out; seed unless given", least=0, below=2**32)

    eval_dataset: str | Source | list[str | Source] | None = _key(None, "held-out data, given as dataset is")
    test_split_size: float | None = _key(None, "a share or a number of dataset's rows to hold out", above=0)
    eval_steps: int | None = _key(None, "steps between evaluations; with eval_dataset alone, only the last", least=1)
    eval_tasks: list[Literal["loss", "needles"]] | None = _key(None, "all that can run unless given")
    needle_lengths: list[int] | None = _key(
        None, "an eighth, a quarter, half and all of max_length unless given", least=1
    )
    needle_depths: list[float] = _key(
        [0.0, 0.25, 0.5, 0.75, 1.0], "where the needle lies, from 0 to 1", least=0, most=1
    )
    needle_keys: list[int] = _key([1, 4], "needles in a text, of which one is asked for", least=1, most=16)
    needle_samples: int = _key(2, "texts for each length, depth and number of keys", least=1)
    report_to: list[Literal["tensorboard", "wandb", "none"]] | None = _key(None, "where else the metrics go")

    max_steps: int | None = _key(None, "optimizer steps, through as many epochs as they take", least=1)
    num_train_epochs: float = _key(1.0, "passes over the data, unless max_steps is given", above=0)
    per_device_train_batch_size: int = _key(1, "rows in one forward pass of a sequence-parallel group", least=1)
    gradient_accumulation_steps: int = _key(1, "forward passes in one optimizer step", least=1)

    gpu_memory_gib: float | None = _key(None, "the memory of each GPU; detected unless given", above=0)
    host_memory_gib: float | None = _key(None, "the memory of each machine; detected unless given", above=0)
    offload_activations: bool | None = _key(None, "keep activations in host memory; as needed unless given")
    kept_layers: int | None = _key(None, "layers that recompute nothing; as many as fit unless given", least=0)
    recomputed_layers: int | None = _key(None, "layers that recompute attention too; as needed unless given", least=0)
    mlp_tiles: int | None = _key(
        None, "parts of a row that the MLP takes in turn; as needed unless given", least=1, most=256
    )

    optim: Literal["adamw_torch", "adamw_torch_fused", "adamw_torch_8bit", "sgd"] = _key(
        "adamw_torch_fused", "the optimizer"
    )
    learning_rate: float = _key(5e-5, "the peak learning rate", least=0)
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = _key("linear", "the schedule")
    warmup_steps: float = _key(0, "a number of steps or, below 1, a share of all steps", least=0)
    weight_decay: float = _key(0.0, "applies to matrices, not to norms and biases", least=0)
    adam_beta1: float = _key(0.9, "how slowly AdamW's mean of the gradient moves", least=0, below=1)
    adam_beta2: float = _key(0.999, "the same for its mean of the gradient's square", least=0, below=1)
    max_grad_norm: float = _key(1.0, "clip the gradient to this norm; 0 does not clip", least=0)

    lora_r: int | None = _key(None, "LoRA's rank; without it every weight trains", least=1)
    lora_alpha: float | None = _key(None, "LoRA's scale times its rank; twice lora_r unless given", above=0)
    lora_dropout: float = _key(0.0, "dropout on LoRA's input", least=0, below=1)
    lora_target_modules: str | list[str] = _key("all-linear", "names of the layers that get adapters")
    lora_modules_to_save: str | list[str] | None = _key(None, "names of modules that train in full beside LoRA")
    lora_target_parameters: list[str] | None = _key(None, "names of weights that get adapters, such as MoE experts'")
    use_rslora: bool = _key(False, "rank-stabilized LoRA: scale by lora_alpha over the square root of lora_r")
    use_dora: bool = _key(False, "DoRA: train each weight's magnitude apart from its direction")
    load_in_4bit: bool = _key(False, "QLoRA: hold the frozen linear layers in bitsandbytes' 4 bits")

    rope_type: Literal["default", "linear", "dynamic", "yarn", "llama3", "longrope"] | None = _key(
        None, "how to scale RoPE"
    )
    rope_factor: float | None = _key(None, "times the unscaled context; what max_length needs unless given", least=1)
    rope_theta: float | None = _key(None, "a new base for RoPE's frequencies", above=1)
    rope_long_factor: list[float] | None = _key(None, "LongRoPE's divisor of each frequency, fastest first", above=0)

    num_processes: int | None = _key(
        None, "processes to start on this machine; under a launcher, those it must start", least=1
    )
    sequence_parallel_size: int = _key(1, "processes that share each row", least=1)
    ring_size: int | None = _key(
        None, "how much of sequence_parallel_size the ring takes; chosen unless given", least=1
    )
    ddp_timeout: int = _key(1800, "seconds that a rank waits for the others within a step", least=1)

    engine: Literal["ddp", "fsdp", "zero1", "zero2", "zero3"] | None = _key(
        None, "ddp, or the launcher's, unless given"
    )
    deepspeed: str | None = _key(None, "a DeepSpeed configuration of your own, as a JSON file")
    offload_optimizer: bool | None = _key(None, "keep the optimizer's state in host memory, and step there")
    offload_parameters: bool | None = _key(None, "keep the weights in host memory while they are not in use")

    format_version: int = _key(FORMAT_VERSION, "the version of the recipe format", least=1)

    @property
    def order_seed(self) -> int:
        """The seed of the order in which rows are trained."""
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def selection_seed(self) -> int:
        """The seed that chooses the rows of `test_split_size` and `row_share`."""
        return self.seed if self.split_seed is None else self.split_seed

    def __post_init__(self) -> None:
        _check_keys(self)
        for name in ("model_name_or_path", "output_dir", "lora_target_modules", "needle_depths", "needle_keys"):
            if not getattr(self, name):
                raise UserError(f"{name} is not set; give it in the recipe or as --{name}")
        has_lora = (
            self.lora_r is not None or Path(self.model_name_or_path, "adapter_config.json").expanduser().is_file()
        )
        if not has_lora:
            for key in fields(self):
                if re.match("lora_|use_rslora|use_dora", key.name) and getattr(self, key.name) != key.default:
                    raise UserError(f"{key.name} is set but lora_r is not, so every weight would train; set lora_r")
        if self.load_in_4bit and (not has_lora or self.random_init or self.fp8_linear):
            raise UserError("load_in_4bit needs lora_r, and goes with neither random_init nor fp8_linear")
        for name, used in (("load_in_4bit", self.load_in_4bit), ("optim adamw_torch_8bit", "8bit" in self.optim)):
            if used and self.engine not in (None, "ddp"):
                raise UserError(f"{name} needs engine ddp, not {self.engine}")
        if self.streaming and not self.max_steps and not all(_is_limited(entry) for entry in as_list(self.dataset)):
            raise UserError("streaming needs max_steps, or a max_tokens for each dataset")
        if any(isinstance(entry, Source) and entry.weight for entry in as_list(self.eval_dataset)):
            raise UserError("eval_dataset is read once through, and takes no weight; max_tokens can shorten it")
        if self.test_split_size and self.test_split_size > 1 and self.test_split_size % 1:
            raise UserError(f"test_split_size must be a whole number, or a share below 1, not {self.test_split_size}")
        if self.test_split_size and self.eval_dataset:
            raise UserError("test_split_size and eval_dataset both give the held-out data; remove one")
        if self.objective != "dpo" and (self.beta, self.loss_type, self.loss_weights) != (0.1, ["sigmoid"], None):
            raise UserError("beta, loss_type and loss_weights need objective dpo")
        if self.objective == "dpo" and not (self.completion_only_loss and self.assistant_only_loss):
            raise UserError("objective dpo never trains on prompts; remove completion_only_loss, assistant_only_loss")
        if not self.loss_type or len(self.loss_weights or self.loss_type) != len(self.loss_type):
            raise UserError("loss_type needs at least one term, and loss_weights one weight for each")
        if max(self.needle_lengths or [0]) > self.max_length:
            raise UserError(f"needle_lengths goes beyond max_length {self.max_length}; raise that")
        if self.rope_long_factor is not None and self.rope_type != "longrope":
            raise UserError("rope_long_factor needs rope_type longrope")
        if self.warmup_steps > 1 and self.warmup_steps % 1:
            raise UserError(f"warmup_steps must be a whole number, or a share below 1, not {self.warmup_steps}")
        if self.warmup_steps and self.lr_scheduler_type == "constant":
            raise UserError("lr_scheduler_type constant has no warmup; use constant_with_warmup, or warmup_steps 0")


def as_list(value: T | list[T] | None) -> list[T]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_limited(entry: object) -> bool:
    return isinstance(entry, Source) and entry.max_tokens is not None


def _check_keys(keys: Source | Recipe) -> None:
    for key in fields(keys):
        _check_range(key.name, getattr(keys, key.name), key.metadata)
    if unknown := [role for role in keys.columns or () if role not in COLUMNS]:
        raise UserError(
            f"columns goes from longctx's names to yours, and {unknown[0]!r} is none of {', '.join(COLUMNS)}"
        )


def _check_range(name: str, value: object, bounds: Mapping[str, float]) -> None:
    for item in value if isinstance(value, list) else ():
        _check_range(name, item, bounds)
    if not isinstance(value, int | float):
        return
    if isinstance(value, int) and abs(value) >= 2**63:
        raise UserError(f"{name} is too large")
    if not math.isfinite(value):
        raise UserError(f"{name} must be finite, not {value}")
    if value < bounds.get("least", -math.inf):
        raise UserError(f"{name} must be at least {bounds['least']}, not {value}")
    if value > bounds.get("most", math.inf):
        raise UserError(f"{name} must be at most {bounds['most']}, not {value}")
    if value <= bounds.get("above", -math.inf):
        raise UserError(f"{name} must be above {bounds['above']}, not {value}")
    if value >= bounds.get("below", math.inf):
        raise UserError(f"{name} must be below {bounds['below']}, not {value}")
