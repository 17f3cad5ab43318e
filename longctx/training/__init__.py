"""Training, evaluating and exporting a recipe's model. Nothing here owns the process: see `commands/`."""
