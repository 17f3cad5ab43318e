"""A base model's tensors under their published names, read one at a time. Loading and exporting both start here."""
