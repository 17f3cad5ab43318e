# The run that release 4dd3d5f stored in finished/, and with SIGUSR1 in step 2 in unfinished/. Never write them anew.
model_name_or_path: model
dataset: rows.jsonl
eval_dataset: rows.jsonl
dtype: float32
max_length: 8
max_steps: 3
save_steps: 2
lora_r: 1
lora_target_modules: v_proj
learning_rate: 0.05
