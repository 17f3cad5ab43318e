# Llama-3-8B from 8K to 64K by a larger theta, for eight 80 GB GPUs. Give your own --dataset.
# The theta, batch and optimizer are those of ProLong's train_64K.sh (github.com/princeton-nlp/ProLong).
model_name_or_path: meta-llama/Meta-Llama-3-8B-Instruct
max_length: 65536
rope_theta: 8e6  # from 5e5
num_processes: 8
engine: fsdp
sequence_parallel_size: 4
gradient_accumulation_steps: 32  # 4M tokens a step
learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_steps: 0.1
weight_decay: 0.1
adam_beta2: 0.95
eval_steps: 100
