"""Texts as numbers: a hash for each word, and one for each run of words."""

import zlib
from collections.abc import Sequence

import numpy as np


def hashed(words: Sequence[str]) -> np.ndarray:
    return np.fromiter((zlib.crc32(word.encode()) for word in words), np.uint32, len(words))


def shingles(words: np.ndarray, size: int) -> np.ndarray:
    """A 64-bit hash of each `size` words in a row, in their order, or one of all if there are fewer."""
    size = min(size, len(words))
    hashes = np.zeros(len(words) - size + 1, np.uint64)
    for offset in range(size):
        hashes = (hashes ^ words[offset : offset + len(hashes)]) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes
