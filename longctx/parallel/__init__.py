"""Sequence parallelism: groups of ranks, the layout of tokens among them, Ulysses and the ring."""
