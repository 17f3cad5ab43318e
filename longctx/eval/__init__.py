"""Held-out loss, loss by position, and needle retrieval."""
