"""Turns rows into tokens and labels, in two steps, so that the tokenizer gets many texts at once between."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from tpu_tune.data import documents
from tpu_tune.data.chats import read_chat
from tpu_tune.data.omissions import left_out
from tpu_tune.data.rendering import GUARD, Rendered
from tpu_tune.data.rows import Reading, Row
from tpu_tune.data.shapes import NO_LOSS, Shape
from tpu_tune.data.token_ids import read_ids
from tpu_tune.data.tokenizer import Tokenizer


class Encoded(NamedTuple):
    ids: list[int]
    labels: list[int] | None = None
    """Unshifted. Text has none, since all of it is trained."""
    is_continued: bool = False
    """Whether it goes on with the example before it."""


Draft = tuple[str, Callable[[Any], list[Encoded]]]
"""A text, and what to make of its `tokenizers.Encoding`."""


class Encoder(Protocol):
    def drafts(self, row: Row) -> Iterator[Draft]: ...

    def encode_all(self, texts: list[str]) -> list[Any]: ...


class IdsEncoder:
    def __init__(self, shape: Shape, vocab: int) -> None:
        self._shape, self._vocab = shape, vocab

    def drafts(self, row: Row) -> Iterator[Draft]:
        encoded = Encoded(*read_ids(row, self._shape, self._vocab))
        yield " " * len(encoded.ids), lambda _: [encoded]  # Its length bounds how many are held at once.

    def encode_all(self, texts: list[str]) -> list[Any]:
        return texts


class TextEncoder:
    """Gives each text one start token, if the model uses any, and one end token. Blanks stay empty."""

    def __init__(self, shape: Shape, tokenizer: Tokenizer, reading: Reading) -> None:
        self._column, self._tokenizer, self._block = shape.columns[0], tokenizer, reading.block

    def drafts(self, row: Row) -> Iterator[Draft]:
        text, first = row.text(self._column), row.first
        if row.first and row.last and not text.strip():
            yield "", lambda _: [Encoded([])]
            return
        for part, last in documents.parts([text], self._block):
            yield self._draft(part, first, last and row.last)
            first = False

    def encode_all(self, texts: list[str]) -> list[Any]:
        return self._tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)

    def _draft(self, text: str, first: bool, last: bool) -> Draft:
        lead, count = ("", 0) if first else self._tokenizer.lead
        return lead + text, lambda encoding: [self._plain(encoding.ids[count:], first, last)]

    def _plain(self, ids: list[int], first: bool, last: bool) -> Encoded:
        tokenizer = self._tokenizer
        ids = tokenizer.started(ids) if first else ids
        if last and ids[-1:] != [tokenizer.end]:
            ids.append(tokenizer.end)
        return Encoded(tokenizer.known(ids), None, not first)


class ChatEncoder:
    """Only the answers and their end tokens get labels."""

    def __init__(self, shape: Shape, tokenizer: Tokenizer, reading: Reading) -> None:
        self._shape, self._tokenizer, self._note = shape, tokenizer, reading.note
        self._renderer = tokenizer.renderer
        self._is_always_opened = bool(self._renderer.opening.strip())  # This also tries the template.

    @property
    def opening(self) -> str | None:
        """What the template has put before the last answer of every chat."""
        return self._renderer.opening if self._is_always_opened else None

    def drafts(self, row: Row) -> Iterator[Draft]:
        chat = read_chat(row, self._shape)
        if not any(
            m["role"] == "assistant"
            and i not in chat.untrained
            and (m["content"].strip() or "tool_calls" in m)
            for i, m in enumerate(chat.messages)
        ):
            yield "", lambda _: [Encoded([], [])]
            return
        rendered = self._renderer.with_answers(self._renderer.guarded(chat))
        for what in left_out(self._renderer, chat):
            self._note(row.file, row.line, f"chat(s) with {what} that the template leaves out")
        if any(m["role"] == "user" and not m["content"].strip() for m in chat.messages):
            self._note(row.file, row.line, "chat(s) with a blank prompt, which are trained as they are")
        if GUARD in rendered.text:
            self._note(
                row.file, row.line, "chat(s) that spell a special token, which is trained as plain text"
            )
        self._is_always_opened &= rendered.is_opened
        yield row.as_text(rendered.text, "the chat"), functools.partial(self._labelled, rendered)

    def encode_all(self, texts: list[str]) -> list[Any]:
        return self._tokenizer.backend.encode_batch(texts, add_special_tokens=False)

    def _labelled(self, rendered: Rendered, encoding: Any) -> list[Encoded]:
        if GUARD in rendered.text:
            return [self._labelled_slowly(rendered)]
        ids = self._tokenizer.known(encoding.ids)
        labels = [NO_LOSS] * len(ids)
        for start, end in rendered.answers:
            first, last = encoding.char_to_token(start), encoding.char_to_token(end - 1)
            if not (
                first
                and last
                and encoding.token_to_chars(first - 1)[1] == start == encoding.token_to_chars(first)[0]
            ):
                return [self._labelled_slowly(rendered)]
            labels[first : last + 1] = ids[first : last + 1]
        return [Encoded(ids, labels)]

    def _labelled_slowly(self, rendered: Rendered) -> Encoded:
        text, answers, _ = rendered
        ids, offsets = self._tokenizer.with_offsets(text, [])
        # A token that straddled the start of an answer could never follow the prompt at inference.
        if cuts := [start for start, _ in answers if any(a < start < b for a, b in offsets)]:
            ids, offsets = self._tokenizer.with_offsets(text, cuts)
        trained = (any(start < b and a < end for start, end in answers) for a, b in offsets)
        return Encoded(
            ids, [i if is_trained else NO_LOSS for i, is_trained in zip(ids, trained, strict=True)]
        )
