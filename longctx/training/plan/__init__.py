"""The memory plan: what a recipe needs on given hardware, from the model's config alone."""
