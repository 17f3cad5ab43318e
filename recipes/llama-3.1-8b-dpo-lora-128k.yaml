# DPO with LoRA on Llama-3.1-8B-Instruct, for one 80 GB GPU. Give your own --dataset of preference pairs.
# A pair's prompt and its two answers together may have 128K tokens. No second model is loaded.
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
objective: dpo
beta: 0.1
max_length: 131072
overlong: drop
lora_r: 16
gradient_accumulation_steps: 8  # rows; at this length a row may hold a single pair
learning_rate: 5e-6
lr_scheduler_type: cosine
warmup_steps: 0.1
test_split_size: 0.02
eval_tasks: [loss]
