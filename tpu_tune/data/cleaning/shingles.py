"""Splits text into words, and hashes its shingles, which are n-grams of words."""

import re
import zlib
from collections.abc import Sequence

import numpy as np

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_CHUNK = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def words(text: str) -> list[str]:
    """The words of `text` in lower case, without punctuation."""
    return _WORD.findall(text.casefold())


def chunks(text: str) -> list[str]:
    """What stands between spaces, in lower case. Punctuation counts, as it does in code."""
    text = text.casefold()
    return text.split() if text.isascii() else _CHUNK.findall(text)


def word_hashes(words: Sequence[str]) -> np.ndarray:
    """uint32 (words,)."""
    return np.fromiter((zlib.crc32(word.encode()) for word in words), np.uint32, len(words))


def shingles(words: np.ndarray, size: int) -> np.ndarray:
    """uint64 (words - size + 1,): a hash of each n-gram of hashed words, or one hash if there are fewer."""
    size = min(size, len(words))
    hashes = np.zeros(len(words) - size + 1, np.uint64)
    for offset in range(size):
        hashes = (hashes ^ words[offset : offset + len(hashes)]) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes
