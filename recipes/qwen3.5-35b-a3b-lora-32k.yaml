# LoRA on Qwen3.5-35B-A3B and its experts at 32K, for one 80 GB GPU and 128 GiB of host memory. Give your own --dataset.
model_name_or_path: Qwen/Qwen3.5-35B-A3B
max_length: 32768
gradient_accumulation_steps: 4  # 128K tokens a step
lora_r: 16
lora_expert_r: 2  # a token goes to 8 experts, whose ranks add up to 16
learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_steps: 0.03
