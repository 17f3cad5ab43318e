# All of Qwen3.5 9B's text weights at 256K, for eight 80 GB GPUs. Give your own --dataset.
model_name_or_path: Qwen/Qwen3.5-9B
max_length: 262144
num_processes: 8
engine: fsdp
sequence_parallel_size: 8  # 32K tokens on each GPU
gradient_accumulation_steps: 4  # 1M tokens a step
learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_steps: 0.03
