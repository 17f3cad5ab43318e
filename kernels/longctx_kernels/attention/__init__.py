"""Attention over spans: the public call, its custom ops, and four backends that keep one contract."""
