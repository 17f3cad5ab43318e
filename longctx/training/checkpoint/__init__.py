"""Saving a run, resuming it, and reading the model in a checkpoint."""
