"""Filling rows with whole documents, and dealing rows to ranks."""

import bisect
from collections import defaultdict

import numpy as np


def pack(lengths: np.ndarray, max_length: int) -> list[list[int]]:
    """Return rows of documents: each, longest first, goes to the fullest row with room. Empty ones are left out."""
    rows: list[list[int]] = []
    rows_by_room: defaultdict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # the keys of rows_by_room that have a row, ascending
    for document in np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)].tolist():
        length = int(lengths[document])
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            room = max_length
            row: list[int] = []
            rows.append(row)
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[place]
        row.append(document)
        if not rows_by_room[room - length]:
            bisect.insort(rooms, room - length)
        rows_by_room[room - length].append(row)
    return rows


def deal(costs: list[int], ranks: int) -> list[list[int]]:
    """Return each rank's rows, as many as the others' and about as costly, with the costliest first.

    Sharded engines meet after every micro-batch, so each round of dealing takes rows that cost about the same.
    """
    hands: list[list[int]] = [[] for _ in range(ranks)]
    totals = [0] * ranks
    by_cost = sorted(range(len(costs)), key=lambda row: -costs[row])
    for first in range(0, len(costs), ranks):
        for rank, row in zip(
            sorted(range(ranks), key=totals.__getitem__), by_cost[first : first + ranks], strict=False
        ):
            hands[rank].append(row)
            totals[rank] += costs[row]
    return hands
