"""Puts examples into rows."""

import bisect
from typing import NamedTuple

import numpy as np


class Rows(NamedTuple):
    """Row r holds `examples[bounds[r] : bounds[r + 1]]`."""

    examples: np.ndarray
    bounds: np.ndarray

    @property
    def total(self) -> int:
        return len(self.bounds) - 1

    def row(self, number: int) -> np.ndarray:
        return self.examples[self.bounds[number] : self.bounds[number + 1]]


def one_each(order: np.ndarray) -> Rows:
    return Rows(order, np.arange(len(order) + 1))


def pack(lengths: np.ndarray, seq_len: int, order: np.ndarray) -> Rows:
    """Longest first, each into the fullest row with room. `order` breaks ties.

    A row that takes an example stays the fullest for the next of that length, so these go in many at a time.
    """
    spare = (seq_len - lengths[order]).astype(np.min_scalar_type(seq_len))  # Small types get a radix sort.
    order = order[np.argsort(spare, kind="stable")]
    row_of = np.empty(len(order), np.int32)
    rows_by_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # The sorted keys of rows_by_room.
    placed = opened = 0
    for unused, left in zip(*(array.tolist() for array in np.unique(spare, return_counts=True)), strict=True):
        length = seq_len - unused
        while left:
            at = bisect.bisect_left(rooms, length)
            room = rooms[at] if at < len(rooms) else seq_len
            each = min(room // length, left)
            if at == len(rooms):
                rows = list(range(opened, opened := opened + left // each))
            else:
                stack = rows_by_room[room]
                rows = [stack.pop() for _ in range(min(len(stack), left // each))]
                if not stack:
                    del rows_by_room[room], rooms[at]
            row_of[placed : placed + len(rows) * each] = np.repeat(rows, each)
            placed, left, room = placed + len(rows) * each, left - len(rows) * each, room - each * length
            if room not in rows_by_room:
                bisect.insort(rooms, room)
            rows_by_room.setdefault(room, []).extend(rows)
    return Rows(order[np.argsort(row_of, kind="stable")], np.cumsum(np.r_[0, np.bincount(row_of)]))
