"""What one of KerasHub's tokenizer classes implies that a preset's files do not say."""

from collections.abc import Mapping
from typing import NamedTuple

ASSETS = "assets/tokenizer"
PROTO = f"{ASSETS}/vocabulary.spm"
VOCABULARY = f"{ASSETS}/vocabulary.json"
MERGES = f"{ASSETS}/merges.txt"
ORIGINAL = f"{ASSETS}/original.json"
"""The Hugging Face tokenizer that one of our exports was made from. KerasHub ignores it."""


class BpeRules(NamedTuple):
    """How a family's original tokenizer prepares text for its merges."""

    pattern: str | None
    """Matches a word. None if the class takes it from the preset, as `split_pattern`."""
    normalizes_nfc: bool = False
    ignore_merges: bool = False
    """Whether a word in the vocabulary is one token even if no merges lead to it, as in tiktoken."""
    plain_tokens: tuple[str, ...] = ()
    """Added tokens that are not special: they are text that a chat may hold."""


class MediaTokens(NamedTuple):
    """The tokens that stand for images, sound or video in a text."""

    switch: str
    """The field in the tokenizer's config which says that the vocabulary has them."""
    tokens: Mapping[str, str]
    """By transformers' name for each."""


class TokenizerClass(NamedTuple):
    bpe_rules: BpeRules | None
    """None for SentencePiece."""
    start: str | None
    end: str
    template: str
    """The family's chat format."""
    required_tokens: tuple[str, ...] = ()
    """Further tokens without which KerasHub refuses a vocabulary."""
    takes_start_and_end: bool = False
    """Whether its config can name other start and end tokens, as `bos_token` and `eos_token`."""
    media_tokens: tuple[MediaTokens, ...] = ()

    @property
    def is_bpe(self) -> bool:
        return self.bpe_rules is not None

    @property
    def assets(self) -> tuple[str, ...]:
        return (VOCABULARY, MERGES) if self.is_bpe else (PROTO,)


def word_pattern(number: str, letters: str = r"\p{L}") -> str:
    """How GPT-4's tokenizer splits text into words, with the pattern `number` for a run of digits.

    `letters` are the classes of the characters that make up a word.
    """
    run = letters if letters == r"\p{L}" else f"[{letters}]"  # As the originals spell it.
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{run}+|"
        + number
        + rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
