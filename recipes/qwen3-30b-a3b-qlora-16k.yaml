# LoRA on a 4-bit Qwen3-30B-A3B at 16K, for one 24 GB GPU and 64 GiB of host memory. Give your own --dataset.
model_name_or_path: Qwen/Qwen3-30B-A3B
max_length: 16384
gradient_accumulation_steps: 8  # 128K tokens a step
lora_r: 16
lora_expert_r: 2  # a token goes to 8 experts, whose ranks add up to 16
load_in_4bit: true
learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_steps: 0.03
