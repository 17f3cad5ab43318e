# LoRA on Llama-3.1-8B at 128K in FP8, for one H100. Give your own --dataset.
model_name_or_path: meta-llama/Llama-3.1-8B
max_length: 131072
gradient_accumulation_steps: 1  # 128K tokens a step
lora_r: 16
learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_steps: 0.03
fp8_attention: true  # see docs/fp8.md for what FP8 costs in quality
fp8_linear: true
