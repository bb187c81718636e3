"""Exact duplicates, near duplicates, and overlap with evaluation data. The first of its kind is kept."""

import array
import collections
import hashlib
import os
import zlib
from collections.abc import Iterable, Sequence
from typing import IO

import numpy as np
from datasketch import LeanMinHash, MinHash, MinHashLSH

from tpu_tune.cleaning.documents import Document, words

JACCARD = 0.7
_SHINGLE = 5
_INDEXES, _BANDS, _ROWS = 10, 2, 6
"""Twenty bands of six make a pair at 0.8 a candidate 99.8% of the time."""
_CROWD = 64
"""An index takes no more documents where it has this many alike, or shared boilerplate would take square
time.
"""
_CONFIRMED = 8


def shingles(parts: Sequence[str], size: int) -> np.ndarray:
    """The distinct 64-bit hashes of each `size` parts in a row, or of all if there are fewer."""
    each = np.fromiter((zlib.crc32(part.encode()) for part in parts), np.uint64, len(parts))
    size = min(size, len(each))
    hashes = np.zeros(len(each) - size + 1, np.uint64)
    for offset in range(size):
        hashes = (hashes ^ each[offset : offset + len(hashes)]) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return np.unique(hashes)


class ExactDuplicates:
    def __init__(self) -> None:
        self._seen: dict[bytes, str] = {}

    def __call__(self, document: Document) -> str | None:
        digest = hashlib.sha256(document.identity.encode()).digest()
        if digest in self._seen:
            return f"the same as {self._seen[digest]}"
        self._seen[digest] = document.place
        return None


class NearDuplicates:
    """MinHash proposes pairs, and the shingles themselves, which wait in `scratch`, confirm them."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch, self._ends = scratch, array.array("q", [0])
        self._empty = MinHash(_INDEXES * _BANDS * _ROWS, hashfunc=int)
        self._indexes = [MinHashLSH(num_perm=_BANDS * _ROWS, params=(_BANDS, _ROWS)) for _ in range(_INDEXES)]
        self._signatures: list[np.ndarray] = []
        self._places: list[str] = []

    def __call__(self, document: Document) -> str | None:
        own, sketch = shingles(document.chunks, _SHINGLE), self._empty.copy()
        own ^= np.uint64(
            zlib.crc32(document.system.encode())
        )  # Chats under other instructions are not alike.
        for first in range(0, len(own), 2**14):
            sketch.update_batch(own[first : first + 2**14].astype(np.uint32).tolist())
        signature = sketch.hashvalues
        parts = [
            LeanMinHash(seed=sketch.seed, hashvalues=values, scheme=sketch.scheme)
            for values in signature.reshape(_INDEXES, -1)
        ]
        found = [index.query(part) for index, part in zip(self._indexes, parts, strict=True)]
        for other in self._likeliest(sorted(set().union(*found)), signature):
            theirs = self._shingles_of(other)
            shared = len(np.intersect1d(own, theirs, assume_unique=True))
            if (similarity := shared / (len(own) + len(theirs) - shared)) >= JACCARD:
                return f"Jaccard {similarity:.2f} with {self._places[other]}"
        for index, part, alike in zip(self._indexes, parts, found, strict=True):
            if len(alike) < _CROWD:
                index.insert(len(self._places), part, check_duplication=False)
        self._ends.append(self._ends[-1] + (self._scratch.write(own.tobytes()) or 0))
        self._signatures.append(signature)
        self._places.append(document.place)
        return None

    def _likeliest(self, candidates: list[int], signature: np.ndarray) -> list[int]:
        if len(candidates) <= 1:
            return candidates
        agreement = (np.array([self._signatures[c] for c in candidates]) == signature).sum(axis=1)
        return [candidates[at] for at in np.argsort(-agreement, kind="stable")[:_CONFIRMED]]

    def _shingles_of(self, number: int) -> np.ndarray:
        self._scratch.flush()
        start, end = self._ends[number : number + 2]
        return np.frombuffer(os.pread(self._scratch.fileno(), end - start, start), np.uint64)


class Overlap:
    """Finds rows with an eval row's prompt, or that share over half of the shorter one's runs of 8 words."""

    _RUN = 8
    _COMMON = 5
    """A run in more eval rows than this is their boilerplate."""

    def __init__(self, held_out: Iterable[Document]) -> None:
        self._prompts: dict[str, str] = {}
        self._places: list[str] = []
        owners = collections.defaultdict(list)
        for number, document in enumerate(held_out):
            self._places.append(document.place)
            if prompt := words(document.prompt):
                self._prompts.setdefault(" ".join(prompt), document.place)
            if len(prompt) >= self._RUN:
                for run in shingles(prompt, self._RUN).tolist():
                    owners[run].append(number)
        self._owners = {run: numbers for run, numbers in owners.items() if len(numbers) <= self._COMMON}
        self._sizes = collections.Counter(number for numbers in self._owners.values() for number in numbers)

    def __call__(self, document: Document) -> str | None:
        if place := self._prompts.get(" ".join(words(document.prompt))):
            return f"the same words as {place}"
        runs = shingles(document.words, self._RUN).tolist()
        hits = collections.Counter(number for run in runs for number in self._owners.get(run, ()))
        for number, count in hits.items():
            if count > (most := min(self._sizes[number], len(runs))) / 2:
                return f"shares {count} of {most} runs of words with {self._places[number]}"
        return None
