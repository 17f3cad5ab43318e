# LoRA on Qwen4 at 128K, for one 80 GB GPU and 128 GiB of host memory. Give your own --dataset.
# It needs transformers 5.27, and is sized for the shape of Qwen4's default config.
model_name_or_path: Qwen/Qwen4
max_length: 131072
rope_type: yarn
rope_factor: 4  # that config's context is 32K; remove both keys for a checkpoint that reaches 128K
gradient_accumulation_steps: 1  # 128K tokens a step
lora_r: 16
learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_steps: 0.03
