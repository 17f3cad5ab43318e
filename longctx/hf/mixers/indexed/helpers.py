"""Recognising the indexers that are written around transformers' top-k helpers.

Each family's modeling file has its own copy of those, so their names alone do not say that they do the same.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

GROUP_KEYS, SELECT_GROUPS = "prepare_compression_groups", "select_compression_indices"
LIST_KEYS, SELECT_TOKENS = "prepare_indexer_keys", "select_indexer_tokens"
BUILD_MASK = "build_attention_mask_from_topk"

_KNOWN_PARAMETERS = {"scores", "attention_mask", "budget", "group_size", "include_tail", "kwargs"}
_OTHER_INDEXERS = {
    "Kolibri1_1Indexer": "an indexer that selects in two rounds, from keys that it rounds to 4 bits",
    "MiniMaxM3VLIndexer": "an indexer that selects blocks for each KV head, by their best key",
}


def takes_selection(module: nn.Module) -> bool:
    """Return whether a module is attention that has an indexer, or that may be handed an earlier layer's selection."""
    return hasattr(module, "indexer") and BUILD_MASK in _names(type(module))


def why_unknown(indexer: type[nn.Module]) -> str | None:
    """Return what sets an indexer apart from those that longctx runs, or None if it is one of them."""
    names, functions = _names(indexer), inspect.unwrap(indexer.forward).__globals__
    for prepare, select, size in ((GROUP_KEYS, SELECT_GROUPS, 2), (LIST_KEYS, SELECT_TOKENS, 1)):
        if {prepare, select, "matmul"} <= names and _selects_the_best(functions[select], size):
            return None
    return _OTHER_INDEXERS.get(
        indexer.__name__, "an indexer without transformers' top-k helpers, which a newer transformers may give it"
    )


def _names(module_class: type[nn.Module]) -> set[str]:
    code = getattr(inspect.unwrap(module_class.forward), "__code__", None)
    return set(code.co_names if code else ())


def _selects_the_best(select: Callable[..., Tensor], size: int) -> bool:
    """Return whether a helper takes a query's two best complete groups, and then its own incomplete one."""
    if not inspect.signature(select).parameters.keys() <= _KNOWN_PARAMETERS:
        return False
    scores, tokens = [3.0, 1.0, 4.0, 2.0, 9.0], 4 * size + size // 2
    options: dict[str, Any] = {"group_size": size} if size > 1 else {}
    with torch.device("cpu"):
        found = select(torch.tensor(scores).expand(1, tokens, -1), torch.arange(tokens + 1)[None], 2 * size, **options)
    for query, keys in enumerate(found[0].tolist()):
        complete = (query + 1) // size
        groups = [*sorted(range(complete), key=lambda group: -scores[group])[:2], complete]
        if set(keys) - {-1} != {key for key in range(query + 1) if key // size in groups}:
            return False
    return True
