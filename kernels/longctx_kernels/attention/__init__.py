"""Attention over spans: the public call, its custom ops, and three backends that keep one contract."""
