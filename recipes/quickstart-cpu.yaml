# SmolLM2-135M at 1K, a few times over one module of Python's standard library. Three minutes on two cores.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset: stdlib:textwrap.py
output_dir: runs/quickstart
max_length: 1024
max_steps: 15
learning_rate: 2e-4
lr_scheduler_type: cosine
