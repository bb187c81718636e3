"""Decides whether one row is a near duplicate of another."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tpu_tune.data.cleaning.boilerplate import Census
from tpu_tune.data.cleaning.documents import Document, chunks
from tpu_tune.data.cleaning.shingles import hashed, shingles

JACCARD = 0.7
_SHINGLE = 5
_SHORTEST_QUESTION = 3


@dataclass
class Wording:
    """A row's hashed words. A chat's prompt comes first, and a text has none."""

    words: np.ndarray
    prompt_length: int
    system: int

    @classmethod
    def of(cls, document: Document) -> "Wording":
        system = int(hashed([document.system])[0])
        if document.answers is None:
            return cls(hashed(chunks(document.text)), 0, system)
        prompt = chunks(document.prompt)
        return cls(hashed(prompt + chunks(document.answers)), len(prompt), system)

    @cached_property
    def shingles(self) -> np.ndarray:
        return shingles(self.words, _SHINGLE)

    @cached_property
    def distinct(self) -> set[int]:
        return set(self.shingles.tolist())

    @property
    def prompt(self) -> np.ndarray:
        return self.words[: self.prompt_length]

    @property
    def answers(self) -> np.ndarray:
        return self.words[self.prompt_length :]


def similarity_of_copies(one: Wording, other: Wording, census: Census) -> float | None:
    """Their Jaccard similarity, if they are near duplicates."""
    if one.system != other.system:
        return None
    shared = one.distinct & other.distinct
    differing = len(one.distinct) + len(other.distinct) - 2 * len(shared)
    whole = len(shared) / (len(shared) + differing)
    if whole < JACCARD or _are_other_chats(one, other):
        return None
    own = len(shared.difference(census.boilerplate_of(one.shingles).tolist()))
    if own and own / (own + differing) >= JACCARD:
        return own / (own + differing)
    return whole if _are_edits_of_one_text(one, other, census) else None


def _are_other_chats(one: Wording, other: Wording) -> bool:
    """Even two rows may share a long passage, and ask or answer something else about it."""
    if not (one.prompt_length or other.prompt_length):
        return False
    if _jaccard(one.answers, other.answers) < JACCARD:
        return True
    questions = _without_shared_ends(one.prompt, other.prompt)
    return min(map(len, questions)) >= _SHORTEST_QUESTION and _jaccard(*questions) < JACCARD


def _jaccard(one: np.ndarray, other: np.ndarray) -> float:
    """Of their sets of words."""
    ours, theirs = set(one.tolist()), set(other.tolist())
    return len(ours & theirs) / len(ours | theirs) if ours or theirs else 1.0


def _without_shared_ends(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    start = _shared_start(one, other)
    one, other = one[start:], other[start:]
    end = _shared_start(one[::-1], other[::-1])
    return one[: len(one) - end], other[: len(other) - end]


def _shared_start(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.argmax(np.append(one[:length] != other[:length], True)))


def _are_edits_of_one_text(one: Wording, other: Wording, census: Census) -> bool:
    """Tells many copies of a text from many rows that fill in a template: both are mostly boilerplate.

    Wherever two copies differ, one of them has the usual wording. A template's gap has no usual wording.
    """
    ours, theirs = _differences(one, other, census), _differences(other, one, census)
    return all(ours.get(place) or theirs.get(place) for place in ours | theirs)


def _differences(one: Wording, other: Wording, census: Census) -> dict[int | None, bool]:
    """For each stretch that only `one` has, whether most rows with the words around it have it too.

    A stretch is known by the shared shingle before it.
    """
    sequence, rows = one.shingles.tolist(), census.rows_with(one.shingles).tolist()
    is_usual, end = {}, 0
    for is_shared, stretch in itertools.groupby(sequence, other.distinct.__contains__):
        start, end = end, end + len(list(stretch))
        if not is_shared:
            around = rows[max(start - 1, 0) : start] + rows[end : end + 1]
            is_usual[sequence[start - 1] if start else None] = min(rows[start:end]) > max(around) / 2
    return is_usual
