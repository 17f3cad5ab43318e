# SmolLM2-135M at 32K with YaRN, on Python's standard library. Without a GPU, quickstart-cpu runs instead.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset: stdlib:*.py
max_length: 32768
rope_type: yarn
rope_factor: 4
max_steps: 60
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_steps: 5
