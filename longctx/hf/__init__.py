"""Everything that knows how transformers builds its models."""
