"""Tokenized examples: from a file, split for evaluation, and fitted to a row's length."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpu_tune.data.rows import Row, read_rows
from tpu_tune.data.shapes import NO_LOSS, Shape, detect_shape, read_chat, read_ids
from tpu_tune.data.tokenizer import Tokenizer
from tpu_tune.display import warn
from tpu_tune.errors import UserError
from tpu_tune.files import user_path
from tpu_tune.settings import BatchSettings


class Example(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    """Unshifted, with NO_LOSS where nothing is trained."""
    line: int

    @property
    def target_tokens(self) -> int:
        return int(np.count_nonzero(self.labels[1:] != NO_LOSS))


@dataclass(frozen=True)
class Examples:
    name: str
    shape: Shape
    items: Sequence[Example]
    skipped: int = 0

    def split(self, share: float, seed: int) -> tuple["Examples", "Examples"]:
        """The examples to train on, and those held out. Whole examples move, so none is in both."""
        count = max(1, round(share * len(self.items)))
        if count >= len(self.items):
            raise UserError(
                f"--eval-split {share} leaves none of {self.name} to train on. Lower it, or add data."
            )
        held = set(np.random.default_rng(seed).permutation(len(self.items))[:count].tolist())
        kept, held_out = (
            [e for i, e in enumerate(self.items) if (i in held) == side] for side in (False, True)
        )
        return Examples(self.name, self.shape, kept), Examples(
            f"{self.name} (held out)", self.shape, held_out
        )

    def fitted(self, seq_len: int) -> "Examples":
        """Splits long text. Skips, with a warning, long chats and examples with nothing to train."""
        # Pieces of a chat, or of labelled ids, would lose the prompt that their answer depends on.
        can_split = not self.shape.is_chat and "labels" not in self.shape.columns[1:]
        kept: list[Example] = []
        empty, long = [], []
        for example in self.items:
            if not example.target_tokens:
                empty.append(example)
            elif len(example.ids) <= seq_len or can_split:
                kept += _pieces(example, seq_len)
            else:
                long.append(example)
        notes = []
        if long:
            longest = max(len(example.ids) for example in long)
            notes.append(f"{self._some(long)} longer than --seq-len {seq_len}; --seq-len {longest} keeps all")
        if empty:
            notes.append(f"{self._some(empty)} without a token to train; give each an answer or some text")
        if not kept:
            raise UserError(f"Nothing is left of {self.name}: {'. '.join(notes)}.")
        for note in notes:
            warn(f"{self.name}: skipped {note}.")
        return Examples(self.name, self.shape, kept, len(long) + len(empty))

    def fingerprint(self) -> str:
        """Names the tokens themselves, wherever their file lies."""
        digest = hashlib.sha256()
        for example in self.items:
            digest.update(
                len(example.ids).to_bytes(8, "little") + example.ids.tobytes() + example.labels.tobytes()
            )
        return digest.hexdigest()

    def _some(self, examples: Sequence[Example]) -> str:
        lines = ", ".join(str(example.line) for example in examples[:3]) + (
            ", ..." if len(examples) > 3 else ""
        )
        return f"{len(examples)} of {len(self.items)} examples (line {lines})"


def read_examples(
    name: str, settings: BatchSettings, vocab: int, tokenizer: Callable[[], Tokenizer]
) -> Examples:
    rows = read_rows(user_path(name))
    shape = detect_shape(rows[0], settings)
    items = [
        Example(np.array(ids, np.int32), np.array(labels, np.int32), row.line)
        for row, (ids, labels) in zip(rows, _tokens(rows, shape, vocab, tokenizer), strict=True)
    ]
    return Examples(name, shape, items)


def _tokens(
    rows: Sequence[Row], shape: Shape, vocab: int, tokenizer: Callable[[], Tokenizer]
) -> Iterator[tuple[list[int], list[int]]]:
    if shape.kind == "input_ids":
        yield from (read_ids(row, shape, vocab) for row in rows)
    elif shape.kind == "text":
        texts = [row.text(shape.columns[0]) for row in rows]
        for first in range(0, len(texts), 1024):
            yield from ((ids, ids) for ids in tokenizer().encode_texts(texts[first : first + 1024]))
    else:
        chats = [read_chat(row, shape) for row in rows]
        encode = tokenizer().encode_chat
        for row, chat in zip(rows, chats, strict=True):
            try:
                yield encode(chat)
            except UserError as error:
                raise row.error(str(error)) from None


def _pieces(example: Example, seq_len: int) -> Iterator[Example]:
    """Pieces overlap by one token, because a piece's first token is never a target."""
    for start in range(0, len(example.ids) - 1, seq_len - 1):
        yield Example(
            example.ids[start : start + seq_len], example.labels[start : start + seq_len], example.line
        )
