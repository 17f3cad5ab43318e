# LoRA on Llama-3.1-8B at 64K, for one 80 GB GPU. Give your own --dataset.
model_name_or_path: meta-llama/Llama-3.1-8B
max_length: 65536
gradient_accumulation_steps: 2  # 128K tokens a step
lora_r: 16
learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_steps: 0.03
