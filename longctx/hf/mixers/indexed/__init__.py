"""Indexed attention: a small scoring head, the indexer, selects the keys that each query sees."""
