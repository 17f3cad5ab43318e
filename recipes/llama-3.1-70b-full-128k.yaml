# All of Llama-3.1-70B's weights at 128K, for four machines of eight 80 GB GPUs. Give your own --dataset.
model_name_or_path: meta-llama/Llama-3.1-70B
max_length: 131072
num_processes: 32
engine: fsdp  # weights, gradients and AdamW take 33 GiB on each GPU
sequence_parallel_size: 16  # Ulysses within a machine, and a ring between two: 8K tokens on each GPU
gradient_accumulation_steps: 4  # 1M tokens a step
learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_steps: 0.03
