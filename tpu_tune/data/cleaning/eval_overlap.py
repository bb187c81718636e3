"""Decontamination: finds the rows that overlap with evaluation data, apart from shared boilerplate."""

import collections
import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tpu_tune.data.cleaning.boilerplate import many_rows
from tpu_tune.data.cleaning.documents import Document
from tpu_tune.data.cleaning.shingles import shingles, word_hashes, words

_NGRAM = 8
_FEW_EVAL_ROWS = 5
"""An n-gram that is in more eval prompts than this is boilerplate."""


class _EvalNgrams(NamedTuple):
    """The n-grams of the eval prompts, divided into distinctive ones and boilerplate."""

    owners: dict[int, list[str]]
    """For each distinctive n-gram, the eval prompts that have it."""
    sizes: dict[str, int]
    """For each eval prompt, the number of its distinctive n-grams."""
    boilerplate: set[int]


class EvalOverlap:
    """Finds rows that have an eval row's prompt, or share over half of the shorter one's 8-grams of words.

    It has to `survey` every row first.
    """

    def __init__(self, held_out: Iterable[Document]) -> None:
        self._places: dict[str, dict[str, str]] = {}
        """By the words of the prompt, and then by the system message."""
        for document in held_out:
            if prompt := _prompt_of(document):
                self._places.setdefault(prompt, {}).setdefault(document.system, document.place)
        self._systems = {prompt: set(map(hash, places)) for prompt, places in self._places.items()}
        self._ngrams = {
            prompt: _ngrams_of(prompt.split()) for prompt in self._places if len(prompt.split()) >= _NGRAM
        }
        self._in_eval = collections.Counter(
            ngram for ngrams in self._ngrams.values() for ngram in set(ngrams)
        )
        self._in_data = collections.Counter[int]()
        self._surveyed: set[bytes] = set()
        self._rows = 0

    def survey(self, document: Document) -> None:
        self._rows += 1
        prompt = _prompt_of(document)
        if prompt in self._systems:
            self._systems[prompt].add(hash(document.system))
        digest = hashlib.sha256(prompt.encode()).digest()
        if digest not in self._surveyed:  # Many answers to one prompt do not make it boilerplate.
            self._surveyed.add(digest)
            self._in_data.update(self._in_eval.keys() & _ngrams_of(document.words))

    def __call__(self, document: Document) -> str | None:
        if place := self._with_same_prompt(document):
            return f"the same words as {place}"
        eval_ngrams = self._eval_ngrams
        ngrams = set(_ngrams_of(document.words)) - eval_ngrams.boilerplate
        hits = collections.Counter(
            prompt for ngram in sorted(ngrams) for prompt in eval_ngrams.owners.get(ngram, ())
        )
        for prompt, count in hits.most_common():
            most = min(eval_ngrams.sizes[prompt], len(ngrams))
            if count > most / 2:
                return f"shares {count} of {most} runs of words with {self._first_place(prompt)}"
        return None

    def _with_same_prompt(self, document: Document) -> str | None:
        prompt = _prompt_of(document)
        if prompt not in self._places and document.context:  # An eval row may have the question alone.
            prompt = " ".join(words(document.prompt.removeprefix(document.context)))
        if prompt not in self._places:
            return None
        if self._is_stock(prompt):
            return self._places[prompt].get(document.system)
        return self._first_place(prompt)

    def _is_stock(self, prompt: str) -> bool:
        """Whether it is a stock prompt such as "Sum it up", whose subject is in each row's system message."""
        return len(self._systems[prompt]) > many_rows(self._rows)

    def _first_place(self, prompt: str) -> str:
        return next(iter(self._places[prompt].values()))

    @cached_property
    def _eval_ngrams(self) -> _EvalNgrams:
        eval_ngrams = _EvalNgrams(collections.defaultdict(list), {}, set())
        for prompt, ngrams in self._ngrams.items():
            distinctive = set() if self._is_stock(prompt) else self._distinctive(ngrams)
            for ngram in distinctive:
                eval_ngrams.owners[ngram].append(prompt)
            eval_ngrams.sizes[prompt] = len(distinctive)
            eval_ngrams.boilerplate.update(ngrams)
        eval_ngrams.boilerplate.difference_update(eval_ngrams.owners)
        return eval_ngrams

    def _distinctive(self, ngrams: list[int]) -> set[int]:
        """Those of an eval prompt's n-grams that hold no word of boilerplate."""
        in_eval = np.array([self._in_eval[ngram] for ngram in ngrams])
        in_data = np.array([self._in_data[ngram] for ngram in ngrams])
        is_distinctive = ~_overlapping(in_eval > _FEW_EVAL_ROWS)
        if is_distinctive.any():
            in_other_rows = in_data + in_eval - 1
            is_common = in_other_rows >= many_rows(len(self._surveyed))
            # A prompt that many rows have whole has leaked many times. Boilerplate is commoner than the rest.
            is_distinctive &= ~_overlapping(is_common & (in_data > 2 * in_data[is_distinctive].min()))
        return {ngram for ngram, distinctive in zip(ngrams, is_distinctive, strict=True) if distinctive}


def _overlapping(is_marked: np.ndarray) -> np.ndarray:
    """Which n-grams of a text share a word with a marked one."""
    reach = _NGRAM - 1
    return np.convolve(is_marked, np.ones(2 * reach + 1))[reach:-reach] > 0


def _prompt_of(document: Document) -> str:
    return " ".join(words(document.prompt))


def _ngrams_of(text: list[str]) -> list[int]:
    return shingles(word_hashes(text), _NGRAM).tolist()
