"""Taking a share of a dataset's rows, and holding rows out.

Rows are drawn by their numbers, before anything is dropped, so the choice depends on neither the tokenizer nor
max_length. For one seed they are the rows that `shuffle` and `train_test_split` of `datasets` would choose.
"""

import math

import numpy as np

from longctx.data.corpus import Corpus
from longctx.errors import UserError


def share_of_rows(corpus: Corpus, seed: int) -> Corpus:
    """Return the corpus with only its source's `row_share` of the rows."""
    if (share := corpus.source.row_share) is None:
        return corpus
    part = corpus.with_rows(_draw(int(share * corpus.rows), corpus.rows, seed))
    if not part.lengths.any():
        raise UserError(f"row_share {share} of the {corpus.rows:,} rows of {corpus.source.path} has nothing to train")
    return part


def held_out_rows(corpora: list[Corpus], size: float, seed: int) -> tuple[list[Corpus], list[Corpus]]:
    """Return the corpora to train on and those to evaluate on. `size` is a share of all their rows, or a number."""
    rows = [corpus.rows for corpus in corpora]
    count = math.ceil(size * sum(rows)) if size < 1 else int(size)
    flags = np.split(_draw(count, sum(rows), seed), np.cumsum(rows)[:-1])
    training = [corpus.with_rows(~own) for corpus, own in zip(corpora, flags, strict=True)]
    held_out = [corpus.with_rows(own) for corpus, own in zip(corpora, flags, strict=True)]
    is_weighted = any(corpus.source.weight for corpus in corpora)
    emptied = [corpus for corpus in training if not corpus.lengths.any()]
    about = f"test_split_size {size:g} holds out {min(count, sum(rows)):,} of {sum(rows):,} rows"
    if len(emptied) == len(training) or (emptied and is_weighted):
        raise UserError(
            f"{about}, which leaves nothing of {emptied[0].source.path} to train on; a text file is one row"
        )
    if not any(corpus.lengths.any() for corpus in held_out):
        raise UserError(f"{about}, none of which has a token to evaluate; raise it")
    return [corpus for corpus in training if corpus.lengths.any()], [c for c in held_out if c.lengths.any()]


def _draw(count: int, rows: int, seed: int) -> np.ndarray:
    """Return a flag for each of `rows` rows, of which `count` are set."""
    flags = np.zeros(rows, bool)
    flags[np.random.default_rng(seed).permutation(rows)[:count]] = True
    return flags
