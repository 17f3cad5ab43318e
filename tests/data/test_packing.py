import numpy as np
import pytest

from longctx.data.packing import deal, pack


def test_best_fit():
    assert pack(np.array([3, 0, 7, 6, 4, 10]), 10) == [[5], [2, 0], [3, 4]]


@pytest.mark.parametrize("seed", range(5))
def test_every_document_is_placed_once_and_rows_are_full(seed):
    lengths = np.random.default_rng(seed).lognormal(np.log(2048), 1.0, 10_000).clip(2, 32768).astype(int)
    rows = pack(lengths, 32768)
    assert sorted(document for row in rows for document in row) == list(range(10_000))
    assert max(lengths[row].sum() for row in rows) <= 32768
    assert lengths.sum() / (len(rows) * 32768) > 0.98


@pytest.mark.parametrize("seed", range(5))
def test_ranks_get_as_many_rows_as_each_other_at_about_the_same_cost(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(np.log(2048), 1.0, 10_000).clip(2, 32768).astype(int)
    costs = rng.permutation([np.square(lengths[row]).sum() for row in pack(lengths, 32768)])[:64]
    hands = deal(costs.tolist(), 4)
    assert sorted(row for hand in hands for row in hand) == list(range(64))
    assert [len(hand) for hand in hands] == [16] * 4
    assert max(costs[hand].sum() for hand in hands) < 1.1 * costs.sum() / 4
    assert deal([1, 9, 8, 2, 5], 2) == [[1, 3, 0], [2, 4]]
