"""Decides whether one row is a near duplicate of another."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tpu_tune.data.cleaning.boilerplate import ShingleCounts
from tpu_tune.data.cleaning.documents import Document
from tpu_tune.data.cleaning.shingles import chunks, shingles, word_hashes

JACCARD = 0.7
_SHINGLE = 5
_SHORTEST_QUESTION = 3


@dataclass
class HashedDocument:
    """A row's words as uint32 hashes. The first `prompt_length` are a chat's prompt; a text has none."""

    words: np.ndarray
    prompt_length: int
    system: int

    @classmethod
    def of(cls, document: Document) -> "HashedDocument":
        system = int(word_hashes([document.system])[0])
        if document.answers is None:
            return cls(word_hashes(chunks(document.text)), 0, system)
        prompt = chunks(document.prompt)
        return cls(word_hashes(prompt + chunks(document.answers)), len(prompt), system)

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


def near_duplicate_similarity(
    one: HashedDocument, other: HashedDocument, shingle_counts: ShingleCounts
) -> float | None:
    """Their Jaccard similarity, if they are near duplicates."""
    if one.system != other.system:
        return None
    shared = one.distinct & other.distinct
    differing = len(one.distinct) + len(other.distinct) - 2 * len(shared)
    jaccard = len(shared) / (len(shared) + differing)
    if jaccard < JACCARD or _are_other_chats(one, other):
        return None
    distinctive = len(shared.difference(shingle_counts.boilerplate_of(one.shingles).tolist()))
    if distinctive and distinctive / (distinctive + differing) >= JACCARD:
        return distinctive / (distinctive + differing)
    return jaccard if _are_edits_of_one_text(one, other, shingle_counts) else None


def _are_other_chats(one: HashedDocument, other: HashedDocument) -> bool:
    """Whether two chats differ in their question or their answer, however long a passage they share."""
    if not (one.prompt_length or other.prompt_length):
        return False
    if _jaccard(one.answers, other.answers) < JACCARD:
        return True
    questions = _without_shared_ends(one.prompt, other.prompt)
    return min(map(len, questions)) >= _SHORTEST_QUESTION and _jaccard(*questions) < JACCARD


def _jaccard(one: np.ndarray, other: np.ndarray) -> float:
    """The Jaccard similarity of two sets of words."""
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


def _are_edits_of_one_text(one: HashedDocument, other: HashedDocument, shingle_counts: ShingleCounts) -> bool:
    """Tells many copies of a text from many rows that fill in a template: both are mostly boilerplate.

    Wherever two copies differ, one of them has the usual wording. A template's gap has no usual wording.
    """
    ours, theirs = _differences(one, other, shingle_counts), _differences(other, one, shingle_counts)
    return all(ours.get(place) or theirs.get(place) for place in ours | theirs)


def _differences(
    one: HashedDocument, other: HashedDocument, shingle_counts: ShingleCounts
) -> dict[int | None, bool]:
    """For each span that only `one` has, whether most rows with the words around it have it too.

    The key of a span is the shared shingle before it.
    """
    sequence, rows = one.shingles.tolist(), shingle_counts.rows_with(one.shingles).tolist()
    is_usual, end = {}, 0
    for is_shared, span in itertools.groupby(sequence, other.distinct.__contains__):
        start, end = end, end + len(list(span))
        if not is_shared:
            around = rows[max(start - 1, 0) : start] + rows[end : end + 1]
            shingle_before = sequence[start - 1] if start else None
            is_usual[shingle_before] = min(rows[start:end]) > max(around) / 2
    return is_usual
