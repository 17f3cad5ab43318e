"""The keywords of `longctx.train`, spelled out so that editors can complete them.

`python -m longctx.recipe_files.reference` generates this file.
"""

from os import PathLike
from typing import Literal, TypedDict

from longctx.config.groups import ConversationPart, Schedule
from longctx.config.sources import DatasetArgument


class RecipeKeywords(TypedDict, total=False):
    model_name_or_path: str | PathLike[str]
    """a model's or an adapter's folder, or its name on the Hub"""
    model_revision: str | None
    """the model's branch, tag or commit on the Hub; main unless given"""
    trust_remote_code: bool
    """allow the model's repository to run its own Python code"""
    random_init: bool
    """start from random weights; needs only the model's config.json"""
    dtype: Literal["bfloat16", "float32"] | None
    """the precision; bfloat16 on a GPU and float32 on a CPU unless given"""
    fp8_attention: bool
    """run attention in 8 bits, on an H100 or H200; faster, and not exact"""
    fp8_linear: bool
    """run the decoder's linear layers in FP8; faster, and not exact"""
    attention_backend: Literal["hopper", "cudnn", "triton", "torch"] | None
    """insist on one of attention's backends; the fastest unless given"""
    share_prefixes: bool
    """compute once what several documents of a batch begin with"""
    add_tokens: str | list[str] | None
    """new tokens; the embedding grows to hold them"""
    add_special_tokens: str | list[str] | None
    """new special tokens, such as a chat template's own"""
    dataset: DatasetArgument
    """files, folders, patterns or names on the Hub"""
    max_length: int
    """tokens in a row"""
    packing: bool
    """fill each row with several documents, which do not see each other"""
    overlong: Literal["error", "drop", "truncate"]
    """what to do with a row beyond max_length"""
    streaming: bool
    """read, and download, only as much as max_steps needs"""
    columns: dict[str, str] | None
    """your names for the columns, as in {text: body}"""
    ignore_columns: list[str] | None
    """columns, and keys of messages, to read the rows without"""
    chat_template: str | PathLike[str] | None
    """a Jinja file or text, or a model to take it from; the model's unless given"""
    allow_left_out: list[ConversationPart] | None
    """what the chat template may leave out of every row"""
    eos_token: str | None
    """the token that ends a text or a turn; the tokenizer's unless given"""
    completion_only_loss: bool
    """train only on the completion of a row that has a prompt"""
    assistant_only_loss: bool
    """train only on the assistant's turns of a conversation"""
    reasoning_turns: Literal["all", "last"] | None
    """whose reasoning is trained, where the template forgets earlier turns'; all unless given"""
    objective: Literal["sft", "dpo"]
    """supervised fine-tuning, or direct preference optimization"""
    beta: float
    """how closely DPO keeps the model to its reference"""
    loss_type: list[Literal["sigmoid", "ipo", "sft"]]
    """the terms that DPO's loss adds up"""
    loss_weights: list[float] | None
    """the weight of each of loss_type; 1 unless given"""
    max_length_counts: Literal["both_answers", "longer_answer"]
    """what counts towards max_length beside a pair's prompt"""
    max_prompt_length: int | None
    """keep only the last this many tokens of a pair's prompt"""
    max_steps: int | None
    """optimizer steps, through as many epochs as they take"""
    num_train_epochs: float
    """passes over the data, unless max_steps is given"""
    per_device_train_batch_size: int
    """rows in one forward pass of a sequence-parallel group"""
    gradient_accumulation_steps: int
    """forward passes in one optimizer step"""
    seed: int
    """settles new weights, and all else that is random"""
    data_seed: int | None
    """settles the order of rows; seed unless given"""
    split_seed: int | None
    """settles which rows are held out or sampled; seed unless given"""
    optim: Literal["adamw_torch", "adamw_torch_fused", "adamw_torch_8bit", "sgd"]
    """the optimizer"""
    learning_rate: float
    """the peak learning rate"""
    lr_scheduler_type: Schedule
    """transformers' schedule of that name"""
    lr_scheduler_kwargs: dict[str, int | float | str] | None
    """its settings, as in {min_lr_rate: 0.1}"""
    warmup_steps: float
    """steps of warmup or, below 1, their share of all steps"""
    warmup_ratio: float
    """the share of all steps that are warmup"""
    weight_decay: float
    """applies to matrices, not to norms and biases"""
    adam_beta1: float
    """how slowly AdamW's mean of the gradient moves"""
    adam_beta2: float
    """the same for its mean of the gradient's square"""
    adam_epsilon: float
    """what AdamW adds to its denominator"""
    max_grad_norm: float
    """clip the gradient to this norm; 0 does not clip"""
    lora_r: int | None
    """LoRA's rank; without it every weight trains"""
    lora_expert_r: int | None
    """LoRA's rank on each of a MoE's experts, at the same scale; lora_r unless given"""
    lora_alpha: float | None
    """LoRA's scale times its rank; twice lora_r unless given"""
    lora_dropout: float
    """dropout on LoRA's input"""
    lora_target_modules: str | list[str]
    """the layers that get adapters; all-linear is every projection in the decoder, experts too"""
    lora_target_parameters: list[str] | None
    """the weights that get adapters, such as experts.down_proj; [] for no experts"""
    lora_modules_to_save: str | list[str] | None
    """names of modules that train in full beside LoRA"""
    use_rslora: bool
    """rank-stabilized LoRA: scale by lora_alpha over the square root of lora_r"""
    use_dora: bool
    """DoRA: train each weight's magnitude apart from its direction"""
    load_in_4bit: bool
    """QLoRA: hold the frozen linear layers and experts in 4 bits"""
    rope_type: Literal["default", "linear", "dynamic", "yarn", "llama3", "longrope"] | None
    """how to scale RoPE"""
    rope_factor: float | None
    """times the unscaled context; what max_length needs unless given"""
    rope_theta: float | None
    """a new base for RoPE's frequencies"""
    rope_long_factor: list[float] | None
    """LongRoPE's divisor of each frequency, fastest first"""
    output_dir: str | PathLike[str]
    """the run's folder; a recipe's file makes it runs/ITS_NAME"""
    overwrite_output_dir: bool
    """replace an earlier run in output_dir"""
    save_final: bool
    """write the trained model to final/"""
    save_strategy: Literal["no", "steps", "epoch"] | None
    """when to save checkpoints; by save_steps unless given"""
    save_steps: int | float | None
    """steps between checkpoints, or a share of all; 0 for none; every half hour unless given"""
    save_total_limit: int | None
    """checkpoints to keep; null for all"""
    resume_from_checkpoint: bool | str | PathLike[str] | None
    """a checkpoint's folder, or true for output_dir's newest"""
    allow_recipe_change: bool
    """resume with another learning rate, schedule or reading of data"""
    max_runtime: float | None
    """save and exit after the step in which this many seconds are up"""
    format_version: int
    """the version of the recipe format"""
    eval_dataset: DatasetArgument | None
    """held-out data, given as dataset is"""
    test_split_size: float | None
    """a share or a number of dataset's rows to hold out"""
    eval_strategy: Literal["no", "steps", "epoch"] | None
    """when to evaluate; by eval_steps and at the end unless given"""
    eval_steps: int | float | None
    """steps between evaluations, or a share of all"""
    eval_tasks: list[Literal["loss", "needles"]] | None
    """what to evaluate; all that can run unless given"""
    needle_lengths: list[int] | None
    """tokens in a text; 1/8, 1/4, 1/2 and all of max_length unless given"""
    needle_depths: list[float]
    """where the needle lies, from 0 to 1"""
    needle_keys: list[int]
    """needles in a text, of which one is asked for"""
    needle_samples: int
    """texts for each length, depth and number of keys"""
    report_to: str | list[str] | None
    """accelerate's trackers, such as tensorboard, wandb or mlflow; or all"""
    run_name: str | None
    """the run's name in the trackers; output_dir's name unless given"""
    project: str | None
    """its project in the trackers; longctx unless given"""
    push_to_hub: bool
    """upload the trained model, with a model card"""
    hub_model_id: str | None
    """the repository to upload to; output_dir's name unless given"""
    hub_revision: str | None
    """the branch to upload to; main unless given"""
    hub_private_repo: bool
    """upload only to a private repository"""
    gpu_memory_gib: float | None
    """the memory of each GPU; detected unless given"""
    host_memory_gib: float | None
    """the memory of each machine; detected unless given"""
    offload_activations: bool | None
    """keep activations in host memory; as needed unless given"""
    kept_layers: int | None
    """layers that recompute nothing; as many as fit unless given"""
    recomputed_layers: int | None
    """layers that recompute attention too; as needed unless given"""
    mlp_tiles: int | None
    """parts of a row that the MLP takes in turn; as needed unless given"""
    num_processes: int | None
    """processes to start on this machine; under a launcher, those it must start"""
    sequence_parallel_size: int
    """processes that share each row"""
    ring_size: int | None
    """how much of sequence_parallel_size the ring takes; chosen unless given"""
    engine: Literal["ddp", "fsdp", "zero1", "zero2", "zero3"] | None
    """how weights are shared; ddp, or the launcher's, unless given"""
    deepspeed: str | PathLike[str] | None
    """a DeepSpeed configuration of your own, as a JSON file"""
    offload_optimizer: bool | None
    """keep the optimizer's state in host memory, and step there"""
    offload_parameters: bool | None
    """keep the weights in host memory while they are not in use"""
    ddp_timeout: int
    """seconds that a rank waits for the others within a step"""
