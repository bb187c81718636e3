"""Finds the wording that many rows share, such as an instruction or a licence header."""

import hashlib
import math
from functools import cached_property
from typing import IO

import numpy as np

_MANY_ROWS, _FEWEST_ROWS = 10, 3
_LONG_STRETCH, _LARGE_SHARE = 12, 0.2
"""With fewer shingles in a row, and a smaller share of their text, common wording is only a stock phrase."""


def many_rows(total: int) -> int:
    """How many of `total` different rows make wording boilerplate. Two are only a text and its copy."""
    half = math.ceil(total / 2)
    return max(_FEWEST_ROWS, min(_MANY_ROWS, half))


class Census:
    """Counts the different rows that have each shingle. `add` them all first. They wait in `scratch`."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._seen: set[bytes] = set()
        self._rows = 0

    def add(self, shingles: np.ndarray) -> None:
        distinct = np.unique(shingles).tobytes()
        digest = hashlib.sha256(distinct).digest()
        if digest not in self._seen:
            self._seen.add(digest)
            self._rows += 1
            self._scratch.write(distinct)

    def boilerplate_of(self, text: np.ndarray) -> np.ndarray:
        """Those of a text's shingles, given in their order, that are boilerplate."""
        is_common = self.rows_with(text) >= many_rows(self._rows)
        stretch = np.cumsum(~is_common)  # Common shingles in a row get the same number.
        length = np.bincount(stretch, weights=is_common)[stretch]
        return text[is_common & (length >= min(_LONG_STRETCH, _LARGE_SHARE * len(text)))]

    def rows_with(self, shingles: np.ndarray) -> np.ndarray:
        """The count for each. One that is far from boilerplate gets 0."""
        frequent, counts = self._table
        if not len(frequent):
            return np.zeros(len(shingles), np.int64)
        places = np.searchsorted(frequent, shingles).clip(max=len(frequent) - 1)
        return np.where(frequent[places] == shingles, counts[places], 0)

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        self._seen.clear()
        self._scratch.flush()
        every = np.memmap(self._scratch, np.uint64, "r+")
        every.sort()
        fewest_kept = many_rows(self._rows) // 2
        later = every[fewest_kept - 1 :]
        frequent = np.unique(np.asarray(later[later == every[: len(later)]]))
        counts = np.searchsorted(every, frequent, "right") - np.searchsorted(every, frequent, "left")
        return frequent, counts
