"""Deals a batch's rows to devices so that their attention work is even.

It takes lengths alone and counts in integers, so every host comes to the same deal.
"""

import heapq
from collections import Counter
from collections.abc import Sequence

import numpy as np


def attention_work(rows: Sequence[np.ndarray], windows: Sequence[int | None]) -> list[int]:
    """The pairs of a query and a key in each row, given its examples' lengths and each block's window.

    Time is taken to be linear in these. All else costs the same for every row.
    """
    blocks = Counter(windows)
    return [sum(count * _pairs(lengths, window) for window, count in blocks.items()) for lengths in rows]


def balance_rows(work: Sequence[int], microbatch_size: int, devices: int) -> list[int]:
    """The row for each place of the batch. A pass keeps its rows."""
    return [
        first + row
        for first in range(0, len(work), microbatch_size)
        for row in _deal_pass(work[first : first + microbatch_size], devices)
    ]


def _pairs(lengths: np.ndarray, window: int | None) -> int:
    lengths = lengths.astype(np.int64)
    seen = np.minimum(lengths, window) if window else lengths  # By an example's last token.
    return int(np.sum(seen * (seen + 1) // 2 + (lengths - seen) * seen))


def _deal_pass(work: Sequence[int], devices: int) -> list[int]:
    """Heaviest first, each to the least busy device with room. Rows stay put unless that is a gain."""
    each, rows = len(work) // devices, range(len(work))
    hands: list[list[int]] = [[] for _ in range(devices)]
    with_room = [(0, device) for device in range(devices)]
    for row in sorted(rows, key=lambda row: -work[row]):
        load, device = heapq.heappop(with_room)
        hands[device].append(row)
        if len(hands[device]) < each:
            heapq.heappush(with_room, (load + work[row], device))

    def busiest(order: list[int]) -> int:
        return max(sum(work[row] for row in order[first : first + each]) for first in rows[::each])

    return min(list(rows), [row for hand in hands for row in hand], key=busiest)
