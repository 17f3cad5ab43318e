# Llama-3.1-8B-Instruct on conversations of up to 64K, for eight 80 GB GPUs. Give your own --dataset.
# The batch and optimizer are those of ProLong's train_sft.sh (github.com/princeton-nlp/ProLong).
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
max_length: 65536
overlong: drop
num_processes: 8
engine: fsdp
sequence_parallel_size: 4
gradient_accumulation_steps: 32  # 4M tokens a step; lower it for less than a billion tokens of data
learning_rate: 2e-5
lr_scheduler_type: cosine
warmup_steps: 0.05
weight_decay: 0.1
