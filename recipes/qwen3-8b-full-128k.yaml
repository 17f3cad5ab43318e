# All of Qwen3-8B's weights at 128K, for eight 80 GB GPUs. Give your own --dataset.
model_name_or_path: Qwen/Qwen3-8B-Base
max_length: 131072
rope_type: yarn
rope_factor: 4  # Qwen3 was trained at 32K
num_processes: 8
engine: fsdp
sequence_parallel_size: 8  # 16K tokens on each GPU
gradient_accumulation_steps: 8  # 1M tokens a step
learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_steps: 0.03
