"""Selecting each query's best keys by a small scoring head, in tiles."""

from longctx_kernels.indexer.api import select_keys

__all__ = ["select_keys"]
