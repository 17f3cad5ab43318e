import numpy as np
import pytest

from longctx.data.packing import pack


def test_best_fit():
    assert pack(np.array([3, 0, 7, 6, 4, 10]), 10) == [[5], [2, 0], [3, 4]]


@pytest.mark.parametrize("seed", range(5))
def test_every_document_is_placed_once_and_rows_are_full(seed):
    lengths = np.random.default_rng(seed).lognormal(np.log(2048), 1.0, 10_000).clip(2, 32768).astype(int)
    rows = pack(lengths, 32768)
    assert sorted(document for row in rows for document in row) == list(range(10_000))
    assert max(lengths[row].sum() for row in rows) <= 32768
    assert lengths.sum() / (len(rows) * 32768) > 0.98
