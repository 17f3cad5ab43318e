"""The rows of all a run's datasets, and the order in which each epoch takes them."""

import bisect
import hashlib
import itertools
import math

import numpy as np

from longctx.config import Recipe
from longctx.data.corpus import Corpus, ReadLimit
from longctx.data.documents import Document, Encoder
from longctx.data.packing import pack
from longctx.data.selection import held_out_rows, share_of_rows
from longctx.data.sources import Found


class Mix:
    """Without weights, the datasets are one pool of documents. With them, each is packed and drawn from by itself."""

    def __init__(self, corpora: list[Corpus], recipe: Recipe, use_weights: bool = True) -> None:
        self.corpora, self.row_length, self._seed = corpora, recipe.row_length, recipe.order_seed
        self.lengths = np.concatenate([corpus.lengths for corpus in corpora])
        self.targets = np.concatenate([corpus.targets for corpus in corpora])
        self._is_branched = np.concatenate([corpus.is_branched for corpus in corpora])
        self._starts = [0, *itertools.accumulate(len(corpus.lengths) for corpus in corpora)]
        weighted = use_weights and any(corpus.source.weight for corpus in corpora)
        self.rows: list[list[int]] = []
        self._pools: list[range] = []
        rows_wanted = []
        bounds = itertools.pairwise(self._starts) if weighted else [(0, len(self.lengths))]
        for corpus, (first, end) in zip(corpora, bounds, strict=False):
            lengths = self.lengths[first:end]
            rows = pack(lengths, recipe.row_length) if recipe.packing else np.flatnonzero(lengths)[:, None].tolist()
            self._pools.append(range(len(self.rows), len(self.rows) + len(rows)))
            self.rows += ([first + document for document in row] for row in rows)
            rows_wanted.append((corpus.source.weight or 1) / (lengths.sum() / len(rows)))  # a weight is about tokens
        self._draws = [max(round(len(self.rows) * wanted / sum(rows_wanted)), 1) for wanted in rows_wanted]
        self.rows_per_epoch = sum(self._draws)

    @classmethod
    def read(cls, found: list[Found], encoder: Encoder, recipe: Recipe, rows: float = math.inf) -> "Mix":
        """Return the data to train on. Reading stops once there is enough for `rows`."""
        corpora = _read(found, encoder, recipe, rows)
        if recipe.test_split_size:
            corpora, _ = held_out_rows(corpora, recipe.test_split_size, recipe.selection_seed)
        return cls(corpora, recipe)

    @classmethod
    def read_held_out(cls, found: list[Found], encoder: Encoder, recipe: Recipe) -> "Mix":
        """Return the data to evaluate on: all of `found`, or the rows of it that `test_split_size` holds out."""
        corpora = _read(found, encoder, recipe, math.inf)
        if recipe.test_split_size:
            _, corpora = held_out_rows(corpora, recipe.test_split_size, recipe.selection_seed)
        return cls(corpora, recipe, use_weights=False)

    def __getitem__(self, document: int) -> Document:
        corpus, number = self._locate(document)
        return corpus[number]

    def sequences(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lengths of these documents' sequences, and of the prefixes that their branches share.

        Whatever the documents cost is the cost of the former less that of the latter.
        """
        is_branched = self._is_branched[documents]
        sequences, shared = [self.lengths[documents[~is_branched]]], [np.zeros(0, np.int64)]
        for corpus, number in map(self._locate, documents[is_branched]):
            starts, forks = corpus.branches(number).T
            sequences.append(np.diff([0, *starts, corpus.lengths[number]]) + np.concatenate([[0], forks]))
            shared.append(forks)
        return np.concatenate(sequences), np.concatenate(shared)

    def _locate(self, document: int) -> tuple[Corpus, int]:
        corpus = bisect.bisect_right(self._starts, document) - 1
        return self.corpora[corpus], document - self._starts[corpus]

    @property
    def passes(self) -> list[float]:
        """How many times an epoch goes through each dataset."""
        passes = [draws / len(pool) for draws, pool in zip(self._draws, self._pools, strict=True)]
        return passes * (len(self.corpora) // len(passes))

    def token_ids(self) -> np.ndarray:
        """Return the distinct ids of all input tokens, in ascending order."""
        return np.unique(np.concatenate([corpus.token_ids for corpus in self.corpora]))

    def target_ids(self) -> np.ndarray:
        """Return the distinct ids that are a target somewhere, in ascending order."""
        return np.unique(np.concatenate([corpus.target_ids for corpus in self.corpora]))

    def order(self, epoch: int) -> np.ndarray:
        """Return an epoch's rows. Each pool is shuffled anew for each pass, and spread evenly over the epoch."""
        rows, times = [], []
        for number, (pool, draws) in enumerate(zip(self._pools, self._draws, strict=True)):
            first_pass, skipped = divmod(epoch * draws, len(pool))
            passes = range(first_pass, first_pass + math.ceil((skipped + draws) / len(pool)))
            stream = [np.random.default_rng([self._seed, each, number]).permutation(len(pool)) for each in passes]
            rows.append(pool.start + np.concatenate(stream)[skipped : skipped + draws])
            times.append((np.arange(draws) + 0.5) / draws)
        return np.concatenate(rows)[np.argsort(np.concatenate(times), kind="stable")]

    def digest(self) -> str:
        """Return a hash of the tokens and their proportions, wherever and however the files are stored."""
        digest = hashlib.sha256(repr(self._draws).encode())
        for corpus in self.corpora:
            digest.update(corpus.checksums[corpus.lengths > 0].astype("<u4").data)
        return digest.hexdigest()


def _read(found: list[Found], encoder: Encoder, recipe: Recipe, rows: float) -> list[Corpus]:
    """Tokenize the datasets, or take them from the cache."""
    weights = [one.source.weight for one in found]
    total = sum(weight or 1 for weight in weights) if any(weights) else 1  # in one pool, any may have to fill it
    corpora = []
    for one in found:
        tokens = rows * recipe.row_length * (one.source.weight or 1) / total
        limit = ReadLimit(min(tokens, one.source.max_tokens or math.inf), math.inf if recipe.packing else rows)
        corpus = Corpus(one, encoder, limit)
        corpus.check(recipe.allow_left_out or ())
        corpora.append(share_of_rows(corpus, recipe.selection_seed))
    return corpora
