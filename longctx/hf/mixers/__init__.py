"""Token mixers: whatever moves information between tokens. Attention is one kind."""
