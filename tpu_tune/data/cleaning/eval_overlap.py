"""Finds the rows that give away evaluation data. Boilerplate that both have gives away nothing."""

import collections
import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tpu_tune.data.cleaning.boilerplate import many_rows
from tpu_tune.data.cleaning.documents import Document, words
from tpu_tune.data.cleaning.shingles import hashed, shingles

_RUN = 8
_FEW_EVAL_ROWS = 5
"""A run in more eval prompts than this is their boilerplate."""


class _Sought(NamedTuple):
    """The runs of the eval prompts, sorted into their own and their boilerplate."""

    owners: dict[int, list[str]]
    """For each run, the eval prompts that have it."""
    sizes: dict[str, int]
    boilerplate: set[int]


class Overlap:
    """Finds rows with an eval row's prompt, or that share over half of the shorter one's runs of 8 words.

    It has to `survey` every row first.
    """

    def __init__(self, held_out: Iterable[Document]) -> None:
        self._places: dict[str, dict[str, str]] = {}
        """By the words of the prompt, and then by the system message."""
        for document in held_out:
            if prompt := _prompt_of(document):
                self._places.setdefault(prompt, {}).setdefault(document.system, document.place)
        self._systems = {prompt: set(map(hash, places)) for prompt, places in self._places.items()}
        self._runs = {
            prompt: _runs_of(prompt.split()) for prompt in self._places if len(prompt.split()) >= _RUN
        }
        self._in_eval = collections.Counter(run for runs in self._runs.values() for run in set(runs))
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
            self._in_data.update(self._in_eval.keys() & _runs_of(document.words))

    def __call__(self, document: Document) -> str | None:
        if place := self._with_same_prompt(document):
            return f"the same words as {place}"
        sought = self._sought
        runs = set(_runs_of(document.words)) - sought.boilerplate
        hits = collections.Counter(prompt for run in sorted(runs) for prompt in sought.owners.get(run, ()))
        for prompt, count in hits.most_common():
            most = min(sought.sizes[prompt], len(runs))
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
        """Such as "Sum it up", where each row's subject is in its system message."""
        return len(self._systems[prompt]) > many_rows(self._rows)

    def _first_place(self, prompt: str) -> str:
        return next(iter(self._places[prompt].values()))

    @cached_property
    def _sought(self) -> _Sought:
        sought = _Sought(collections.defaultdict(list), {}, set())
        for prompt, runs in self._runs.items():
            own = set() if self._is_stock(prompt) else self._own(runs)
            for run in own:
                sought.owners[run].append(prompt)
            sought.sizes[prompt] = len(own)
            sought.boilerplate.update(runs)
        sought.boilerplate.difference_update(sought.owners)
        return sought

    def _own(self, runs: list[int]) -> set[int]:
        """Those of an eval prompt's runs that hold no word of boilerplate."""
        in_eval = np.array([self._in_eval[run] for run in runs])
        in_data = np.array([self._in_data[run] for run in runs])
        is_own = ~_overlapping(in_eval > _FEW_EVAL_ROWS)
        if is_own.any():
            in_other_rows = in_data + in_eval - 1
            is_common = in_other_rows >= many_rows(len(self._surveyed))
            # A prompt that many rows have whole has leaked many times. Boilerplate is commoner than the rest.
            is_own &= ~_overlapping(is_common & (in_data > 2 * in_data[is_own].min()))
        return {run for run, own in zip(runs, is_own, strict=True) if own}


def _overlapping(is_marked: np.ndarray) -> np.ndarray:
    """Which runs of a text share a word with a marked one."""
    reach = _RUN - 1
    return np.convolve(is_marked, np.ones(2 * reach + 1))[reach:-reach] > 0


def _prompt_of(document: Document) -> str:
    return " ".join(words(document.prompt))


def _runs_of(text: list[str]) -> list[int]:
    return shingles(hashed(text), _RUN).tolist()
