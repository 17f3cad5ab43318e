"""The backward: `plan.py` chooses among the kernels here and, above head dim 256, those of `wide/`."""
