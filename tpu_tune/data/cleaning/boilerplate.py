"""Finds boilerplate: wording that many rows share, such as an instruction or a licence header."""

import hashlib
import math
from functools import cached_property
from typing import IO

import numpy as np

_MANY_ROWS, _FEWEST_ROWS = 10, 3
_LONG_SPAN, _LARGE_SHARE = 12, 0.2
"""Common wording is boilerplate if it spans this many shingles, or this share of its text."""


def many_rows(total: int) -> int:
    """How many of `total` distinct rows must share wording for it to be boilerplate."""
    half = math.ceil(total / 2)
    return max(_FEWEST_ROWS, min(_MANY_ROWS, half))


class ShingleCounts:
    """Counts the distinct rows that have each shingle. `add` every row first; `scratch` holds them."""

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
        span = np.cumsum(~is_common)  # Common shingles in a row get the same number.
        length = np.bincount(span, weights=is_common)[span]
        return text[is_common & (length >= min(_LONG_SPAN, _LARGE_SHARE * len(text)))]

    def rows_with(self, shingles: np.ndarray) -> np.ndarray:
        """The number of rows with each of `shingles`, or 0 for one that is far too rare to be boilerplate."""
        frequent, counts = self._table
        if not len(frequent):
            return np.zeros(len(shingles), np.int64)
        places = np.searchsorted(frequent, shingles).clip(max=len(frequent) - 1)
        return np.where(frequent[places] == shingles, counts[places], 0)

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """The frequent shingles, sorted, and their counts."""
        self._seen.clear()
        self._scratch.flush()
        all_shingles = np.memmap(self._scratch, np.uint64, "r+")
        all_shingles.sort()
        min_count = many_rows(self._rows) // 2
        # In a sorted array, a value occurs n times if it equals the one n - 1 places before it.
        later = all_shingles[min_count - 1 :]
        frequent = np.unique(np.asarray(later[later == all_shingles[: len(later)]]))
        counts = np.searchsorted(all_shingles, frequent, "right") - np.searchsorted(
            all_shingles, frequent, "left"
        )
        return frequent, counts
