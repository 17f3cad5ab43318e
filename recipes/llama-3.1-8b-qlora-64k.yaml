# LoRA on a 4-bit Llama-3.1-8B at 64K, for one 24 GB GPU and 64 GiB of host memory. Give your own --dataset.
model_name_or_path: meta-llama/Llama-3.1-8B
max_length: 65536
gradient_accumulation_steps: 2  # 128K tokens a step
lora_r: 16
load_in_4bit: true
learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_steps: 0.03
