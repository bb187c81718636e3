"""Exact and near duplicates. The first of its kind is kept."""

import array
import hashlib
import os
from typing import IO, NamedTuple

import numpy as np
from datasketch import LeanMinHash, MinHash, MinHashLSH

from tpu_tune.data.cleaning.boilerplate import Census
from tpu_tune.data.cleaning.documents import Document
from tpu_tune.data.cleaning.similarity import Wording, similarity_of_copies

_INDEXES, _BANDS, _ROWS = 10, 2, 6
"""Twenty bands of six make a pair at 0.8 a candidate 99.8% of the time."""
_CROWD = 64
"""An index takes no more documents where it has this many alike, or shared boilerplate would take square
time.
"""
_CONFIRMED = 8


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
    """MinHash proposes pairs, and the words themselves, which wait in `scratch`, confirm them."""

    def __init__(self, scratch: IO[bytes], census: Census) -> None:
        self._scratch, self._ends = scratch, array.array("q", [0])
        self._census, self._index = census, _Index()
        self._places: list[str] = []

    def survey(self, document: Document) -> None:
        self._census.add(Wording.of(document).shingles)

    def __call__(self, document: Document) -> str | None:
        wording = Wording.of(document)
        searches = [self._index.search(shingles) for shingles in self._to_look_for(wording)]
        for other in dict.fromkeys(row for search in searches for row in self._index.likeliest(search)):
            if similarity := similarity_of_copies(wording, self._kept(other), self._census):
                return f"Jaccard {similarity:.2f} with {self._places[other]}"
        for search in searches:
            self._index.insert(len(self._places), search)
        self._keep(wording)
        self._places.append(document.place)
        return None

    def _to_look_for(self, wording: Wording) -> list[np.ndarray]:
        """A row's own shingles. One that is mostly boilerplate may also be one of many copies of a text."""
        every = np.unique(wording.shingles)
        own = np.setdiff1d(every, self._census.boilerplate_of(wording.shingles))
        sets = [own] if len(own) > len(every) / 2 else [own, every]
        # Chats under other system messages are not alike.
        return [shingles ^ np.uint64(wording.system) for shingles in sets if len(shingles)]

    def _keep(self, wording: Wording) -> None:
        header = np.array([wording.prompt_length, wording.system], np.uint32)
        self._ends.append(self._ends[-1] + self._scratch.write(header.tobytes() + wording.words.tobytes()))

    def _kept(self, number: int) -> Wording:
        self._scratch.flush()
        start, end = self._ends[number : number + 2]
        stored = np.frombuffer(os.pread(self._scratch.fileno(), end - start, start), np.uint32)
        return Wording(stored[2:], int(stored[0]), int(stored[1]))


class _Search(NamedTuple):
    signature: np.ndarray
    parts: list[LeanMinHash]
    found: list[list[int]]
    """The entries that are alike in each part."""


class _Index:
    """Finds the rows whose sets of shingles may be like a new one. A row can have several entries."""

    def __init__(self) -> None:
        self._empty = MinHash(_INDEXES * _BANDS * _ROWS, hashfunc=int)
        self._indexes = [MinHashLSH(num_perm=_BANDS * _ROWS, params=(_BANDS, _ROWS)) for _ in range(_INDEXES)]
        self._signatures: list[np.ndarray] = []
        self._rows: list[int] = []

    def search(self, shingles: np.ndarray) -> _Search:
        sketch = self._empty.copy()
        for first in range(0, len(shingles), 2**14):
            sketch.update_batch(shingles[first : first + 2**14].astype(np.uint32).tolist())
        parts = [
            LeanMinHash(seed=sketch.seed, hashvalues=values, scheme=sketch.scheme)
            for values in sketch.hashvalues.reshape(_INDEXES, -1)
        ]
        found = [index.query(part) for index, part in zip(self._indexes, parts, strict=True)]
        return _Search(sketch.hashvalues, parts, found)

    def likeliest(self, search: _Search) -> list[int]:
        entries = sorted(set().union(*search.found))
        if len(entries) > 1:
            agreement = (np.array([self._signatures[entry] for entry in entries]) == search.signature).sum(1)
            entries = [entries[at] for at in np.argsort(-agreement, kind="stable")[:_CONFIRMED]]
        return [self._rows[entry] for entry in entries]

    def insert(self, row: int, search: _Search) -> None:
        for index, part, alike in zip(self._indexes, search.parts, search.found, strict=True):
            if len(alike) < _CROWD:
                index.insert(len(self._rows), part, check_duplication=False)
        self._signatures.append(search.signature)
        self._rows.append(row)
