# LoRA on GPT-OSS-20B and its experts at 128K, for one 80 GB GPU and 128 GiB of host memory. Give your own --dataset.
model_name_or_path: openai/gpt-oss-20b
max_length: 131072
gradient_accumulation_steps: 1  # 128K tokens a step
lora_r: 16
learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_steps: 0.03
