# All of Llama-3.1-8B's weights at 128K, for one 80 GB GPU and 128 GiB of host memory. Give your own --dataset.
model_name_or_path: meta-llama/Llama-3.1-8B
max_length: 131072
optim: adamw_torch_8bit
learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_steps: 0.03
