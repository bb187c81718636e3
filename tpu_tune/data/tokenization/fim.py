"""Fill in the middle: a text is cut at two random characters, and its middle moves to the end."""

import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from tpu_tune.data.formats.dataset_format import DatasetFormat
from tpu_tune.data.readers.rows import Reading
from tpu_tune.data.tokenization.encoders import Draft, Encoded, TextEncoder
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.errors import UserError

_SPELLINGS = (
    *(
        [form.format(part) for part in ("prefix", "suffix", "middle")]
        for form in ("<fim_{}>", "<|fim_{}|>", "<fim-{}>")
    ),
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
)
_ADDED = 12
"""Room for the markers, the start and the end, and for the tokens that the cuts split."""


class Infilling(NamedTuple):
    rate: float
    spm_rate: float
    seq_len: int
    seed: int


class InfillEncoder(TextEncoder):
    """A chosen text is first split into stretches that fit a row, so a middle always sees both its sides."""

    def __init__(
        self, data_format: DatasetFormat, tokenizer: Tokenizer, reading: Reading, terms: Infilling
    ) -> None:
        super().__init__(data_format, tokenizer, reading)
        found = ([tokenizer.backend.token_to_id(token) for token in tokens] for tokens in _SPELLINGS)
        self._markers = next((ids for ids in found if None not in ids), [])
        if not self._markers:
            raise UserError(
                "--fim-rate needs tokens such as <fim_prefix>, and this model's tokenizer has none. Drop it, "
                "or take a code model such as Granite or Qwen2.5-Coder."
            )
        if terms.seq_len < 2 * _ADDED:
            raise UserError(f"--fim-rate needs a --seq-len of at least {2 * _ADDED}. Raise it.")
        self._terms, self._random = terms, random.Random(terms.seed)
        self._was_plain = False

    def _draft(self, text: str, first: bool, last: bool) -> Draft:
        first, self._was_plain = first or not self._was_plain, self._random.random() >= self._terms.rate
        if self._was_plain:
            return super()._draft(text, first, last)
        dice = random.Random(self._random.getrandbits(64))
        return text, lambda encoding: list(self._stretches(text, encoding, dice))

    def encode_all(self, texts: list[str]) -> list[Any]:
        return self._tokenizer.backend.encode_batch(texts, add_special_tokens=False)

    def _stretches(self, text: str, encoding: Any, dice: random.Random) -> Iterator[Encoded]:
        count = -(-len(encoding) // (self._terms.seq_len - _ADDED))
        starts = (encoding.token_to_chars(n * len(encoding) // count)[0] for n in range(1, count))
        for start, end in itertools.pairwise(sorted({0, *starts, len(text)})):
            yield from self._rearranged(text[start:end], dice)

    def _rearranged(self, text: str, dice: random.Random) -> Iterator[Encoded]:
        a, b = sorted(dice.randint(0, len(text)) for _ in range(2))
        prefix, middle, suffix = (self._tokenizer.encode(t, True) for t in (text[:a], text[a:b], text[b:]))
        pre, suf, mid = self._markers
        if dice.random() < self._terms.spm_rate:
            ids = [pre, suf, *suffix, mid, *prefix, *middle]
        else:
            ids = [pre, *prefix, suf, *suffix, mid, *middle]
        ids = [*self._tokenizer.start, *ids, self._tokenizer.end]
        if len(ids) <= self._terms.seq_len:
            yield Encoded(ids)
        else:
            for half in (text[: len(text) // 2], text[len(text) // 2 :]):
                yield from self._rearranged(half, dice)
