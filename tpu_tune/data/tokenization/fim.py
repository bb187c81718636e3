"""Fill-in-the-middle (FIM): a text is cut at two random characters, and its middle moves to the end."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from tpu_tune.data.formats.dataset_format import DatasetFormat
from tpu_tune.data.readers.rows import ReadOptions
from tpu_tune.data.tokenization.encoders import PendingText, TextEncoder, TokenizedExample
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.errors import UserError

_SENTINELS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
)
_EXTRA_TOKENS = 12
"""Room for the sentinels, the start and end tokens, and for the tokens that the cuts split."""


class FimConfig(NamedTuple):
    rate: float
    """The share of the texts that are rearranged."""
    spm_rate: float
    """The share of those in suffix-prefix-middle order. The others are prefix-suffix-middle."""
    seq_len: int
    seed: int


class FimEncoder(TextEncoder):
    """Splits a chosen text into chunks that fit a row, so a middle always sees its prefix and suffix."""

    def __init__(
        self, data_format: DatasetFormat, tokenizer: Tokenizer, options: ReadOptions, config: FimConfig
    ) -> None:
        super().__init__(data_format, tokenizer, options)
        found = ([tokenizer.backend.token_to_id(token) for token in tokens] for tokens in _SENTINELS)
        self._sentinels = next((ids for ids in found if None not in ids), [])
        if not self._sentinels:
            raise UserError(
                "--fim-rate needs tokens such as <fim_prefix>, and this model's tokenizer has none. Drop it, "
                "or take a code model such as Granite or Qwen2.5-Coder."
            )
        if config.seq_len < 2 * _EXTRA_TOKENS:
            raise UserError(f"--fim-rate needs a --seq-len of at least {2 * _EXTRA_TOKENS}. Raise it.")
        self._config, self._random = config, random.Random(config.seed)
        self._was_plain = False

    def _pending_text(self, text: str, first: bool, last: bool) -> PendingText:
        first = first or not self._was_plain  # A plain part cannot continue a rearranged one.
        self._was_plain = self._random.random() >= self._config.rate
        if self._was_plain:
            return super()._pending_text(text, first, last)
        rng = random.Random(self._random.getrandbits(64))
        return text, lambda encoding: list(self._fim_examples(text, encoding, rng))

    def encode_all(self, texts: list[str]) -> list[Any]:
        return self._tokenizer.backend.encode_batch(texts, add_special_tokens=False)

    def _fim_examples(self, text: str, encoding: Any, rng: random.Random) -> Iterator[TokenizedExample]:
        count = math.ceil(len(encoding) / (self._config.seq_len - _EXTRA_TOKENS))
        starts = (encoding.token_to_chars(n * len(encoding) // count)[0] for n in range(1, count))
        for start, end in itertools.pairwise(sorted({0, *starts, len(text)})):
            yield from self._rearranged(text[start:end], rng)

    def _rearranged(self, text: str, rng: random.Random) -> Iterator[TokenizedExample]:
        """One example, or those of each half of `text` if it would not fit a row."""
        a, b = sorted(rng.randint(0, len(text)) for _ in range(2))
        prefix, middle, suffix = (self._tokenizer.encode(t, True) for t in (text[:a], text[a:b], text[b:]))
        pre, suf, mid = self._sentinels
        if rng.random() < self._config.spm_rate:
            ids = [pre, suf, *suffix, mid, *prefix, *middle]
        else:
            ids = [pre, *prefix, suf, *suffix, mid, *middle]
        ids = [*self._tokenizer.start, *ids, self._tokenizer.end]
        if len(ids) <= self._config.seq_len:
            yield TokenizedExample(ids)
        else:
            for half in (text[: len(text) // 2], text[len(text) // 2 :]):
                yield from self._rearranged(half, rng)
