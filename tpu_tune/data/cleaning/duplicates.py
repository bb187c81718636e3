"""Exact and near deduplication. Of each set of duplicates, the first row is kept."""

import array
import hashlib
import os
from typing import IO, NamedTuple

import numpy as np
from datasketch import LeanMinHash, MinHash, MinHashLSH

from tpu_tune.data.cleaning.boilerplate import ShingleCounts
from tpu_tune.data.cleaning.documents import Document
from tpu_tune.data.cleaning.similarity import HashedDocument, near_duplicate_similarity

_INDEXES, _BANDS, _ROWS = 10, 2, 6
"""With 20 LSH bands of 6 rows in all, a pair of Jaccard similarity 0.8 is proposed 99.8% of the time."""
_MAX_BUCKET = 64
"""An index takes no more entries that match this many, or shared boilerplate would take quadratic time."""
_MAX_CANDIDATES = 8
"""The most candidates of one query whose words are compared."""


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
    """MinHash LSH proposes candidates, and their words, which `scratch` holds on disk, confirm them."""

    def __init__(self, scratch: IO[bytes], shingle_counts: ShingleCounts) -> None:
        self._scratch, self._ends = scratch, array.array("q", [0])
        self._shingle_counts, self._index = shingle_counts, _LshIndex()
        self._places: list[str] = []

    def survey(self, document: Document) -> None:
        """The first pass, which counts shingles to find boilerplate."""
        self._shingle_counts.add(HashedDocument.of(document).shingles)

    def __call__(self, document: Document) -> str | None:
        hashed = HashedDocument.of(document)
        queries = [self._index.query(shingles) for shingles in self._shingle_sets(hashed)]
        candidates = dict.fromkeys(row for query in queries for row in self._index.candidates(query))
        for other in candidates:
            if similarity := near_duplicate_similarity(hashed, self._load(other), self._shingle_counts):
                return f"Jaccard {similarity:.2f} with {self._places[other]}"
        for query in queries:
            self._index.insert(len(self._places), query)
        self._save(hashed)
        self._places.append(document.place)
        return None

    def _shingle_sets(self, hashed: HashedDocument) -> list[np.ndarray]:
        """The sets to look up: a row's shingles without boilerplate, and all of them if most are boilerplate.

        Such a row may be one of many copies of a text.
        """
        every = np.unique(hashed.shingles)
        distinctive = np.setdiff1d(every, self._shingle_counts.boilerplate_of(hashed.shingles))
        sets = [distinctive] if len(distinctive) > len(every) / 2 else [distinctive, every]
        # Chats under other system messages are not alike.
        return [shingles ^ np.uint64(hashed.system) for shingles in sets if len(shingles)]

    def _save(self, hashed: HashedDocument) -> None:
        header = np.array([hashed.prompt_length, hashed.system], np.uint32)
        self._ends.append(self._ends[-1] + self._scratch.write(header.tobytes() + hashed.words.tobytes()))

    def _load(self, number: int) -> HashedDocument:
        self._scratch.flush()
        start, end = self._ends[number : number + 2]
        stored = np.frombuffer(os.pread(self._scratch.fileno(), end - start, start), np.uint32)
        return HashedDocument(stored[2:], int(stored[0]), int(stored[1]))


class _LshQuery(NamedTuple):
    signature: np.ndarray
    parts: list[LeanMinHash]
    found: list[list[int]]
    """The entries that are alike in each part."""


class _LshIndex:
    """Finds the rows whose sets of shingles may be similar to a new one. A row can have several entries."""

    def __init__(self) -> None:
        self._empty = MinHash(_INDEXES * _BANDS * _ROWS, hashfunc=int)
        self._indexes = [MinHashLSH(num_perm=_BANDS * _ROWS, params=(_BANDS, _ROWS)) for _ in range(_INDEXES)]
        self._signatures: list[np.ndarray] = []
        self._rows: list[int] = []

    def query(self, shingles: np.ndarray) -> _LshQuery:
        sketch = self._empty.copy()
        for first in range(0, len(shingles), 2**14):
            sketch.update_batch(shingles[first : first + 2**14].astype(np.uint32).tolist())
        parts = [
            LeanMinHash(seed=sketch.seed, hashvalues=values, scheme=sketch.scheme)
            for values in sketch.hashvalues.reshape(_INDEXES, -1)
        ]
        found = [index.query(part) for index, part in zip(self._indexes, parts, strict=True)]
        return _LshQuery(sketch.hashvalues, parts, found)

    def candidates(self, query: _LshQuery) -> list[int]:
        """The rows whose signatures agree most with that of `query`."""
        entries = sorted(set().union(*query.found))
        if len(entries) > 1:
            agreement = (np.array([self._signatures[entry] for entry in entries]) == query.signature).sum(1)
            entries = [entries[at] for at in np.argsort(-agreement, kind="stable")[:_MAX_CANDIDATES]]
        return [self._rows[entry] for entry in entries]

    def insert(self, row: int, query: _LshQuery) -> None:
        for index, part, alike in zip(self._indexes, query.parts, query.found, strict=True):
            if len(alike) < _MAX_BUCKET:
                index.insert(len(self._rows), part, check_duplication=False)
        self._signatures.append(query.signature)
        self._rows.append(row)
