# The result of llama-3-8b-extend-64k on to 128K, for eight 80 GB GPUs. Give your own --dataset.
# The first stage's settings. The theta doubles with the length, which is our choice and no published one.
model_name_or_path: runs/llama-3-8b-extend-64k/final
max_length: 131072
rope_theta: 1.6e7
num_processes: 8
engine: fsdp
sequence_parallel_size: 8
gradient_accumulation_steps: 32  # 4M tokens a step
learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_steps: 0.1
weight_decay: 0.1
adam_beta2: 0.95
eval_steps: 100
