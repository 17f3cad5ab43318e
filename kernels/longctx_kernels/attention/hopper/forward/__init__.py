"""The forward up to head dim 256, in 16 and in 8 bits."""
