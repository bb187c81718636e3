"""Turns rows into tokens and labels, in two steps, so that the tokenizer gets many texts at once between."""

import bisect
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from tpu_tune.data.chat import answers
from tpu_tune.data.chat.answers import Rendered
from tpu_tune.data.chat.messages import read_chat
from tpu_tune.data.chat.omissions import left_out
from tpu_tune.data.chat.template_style import GUARD
from tpu_tune.data.formats.dataset_format import NO_LOSS, DatasetFormat
from tpu_tune.data.formats.unsupported_rows import check_media
from tpu_tune.data.readers import text_files
from tpu_tune.data.readers.rows import Reading, Row
from tpu_tune.data.tokenization.tokenizer import Tokenizer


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
    def __init__(self, data_format: DatasetFormat, vocab: int) -> None:
        self._format, self._vocab = data_format, vocab

    def drafts(self, row: Row) -> Iterator[Draft]:
        encoded = Encoded(*read_ids(row, self._format, self._vocab))
        yield " " * len(encoded.ids), lambda _: [encoded]  # Its length bounds how many are held at once.

    def encode_all(self, texts: list[str]) -> list[Any]:
        return texts


def read_ids(row: Row, data_format: DatasetFormat, vocab: int) -> tuple[list[int], list[int]]:
    """Ids and unshifted labels. Positions that an `attention_mask` marks as padding are left out."""
    for name in ("completion_mask", "assistant_masks"):
        if row.column(name) and not row.column("labels"):
            raise row.error(f"'{name}' would be ignored. Give 'labels' instead, with -100 for no loss.")
    check_media(row, data_format)
    ids = _integers(row, "input_ids")
    labelled = "labels" in data_format.columns or row.column("labels")
    labels = _integers(row, "labels") if labelled else ids
    mask = _integers(row, "attention_mask") if row.column("attention_mask") else [1] * len(ids)
    for name, values in (("labels", labels), ("attention_mask", mask)):
        if len(values) != len(ids):
            raise row.error(
                f"{len(ids)} input_ids but {len(values)} {name}. Give one for each id, unshifted."
            )
    for value in (*ids, *(label for label in labels if label != NO_LOSS)):
        if not 0 <= value < vocab:
            raise row.error(
                f"the id {value} is outside the model's vocabulary of {vocab}. Use its tokenizer."
            )
    real = [index for index, is_real in enumerate(mask) if is_real]
    return [ids[index] for index in real], [labels[index] for index in real]


def _integers(row: Row, name: str) -> list[int]:
    values = row.cell(name)
    if not isinstance(values, list) or not all(type(value) is int for value in values):
        raise row.error(f"'{name}' must be a JSON list of whole numbers.")
    return values


class TextEncoder:
    """Gives each text one start token, if the model uses any, and one end token. Blanks stay empty."""

    def __init__(self, data_format: DatasetFormat, tokenizer: Tokenizer, reading: Reading) -> None:
        self._column, self._tokenizer, self._block = data_format.columns[0], tokenizer, reading.block

    def drafts(self, row: Row) -> Iterator[Draft]:
        text, first = row.text(self._column), row.first
        if row.first and row.last and not text.strip():
            yield "", lambda _: [Encoded([])]
            return
        for part, last in text_files.parts([text], self._block):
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

    def __init__(self, data_format: DatasetFormat, tokenizer: Tokenizer, reading: Reading) -> None:
        self._format, self._tokenizer, self._note = data_format, tokenizer, reading.note
        self._renderer = tokenizer.renderer
        self._renderer.check()  # A template that takes no chat at all is not a row's fault.
        self._openings: set[str] = set()

    @property
    def opening(self) -> str | None:
        """What the template has put between the prompt and every answer."""
        if len(self._openings) != 1:
            return None
        return next(iter(self._openings)) or None

    def drafts(self, row: Row) -> Iterator[Draft]:
        chat = read_chat(row, self._format)
        if not any(
            m["role"] == "assistant"
            and i not in chat.untrained
            and (m["content"].strip() or "tool_calls" in m)
            for i, m in enumerate(chat.messages)
        ):
            yield "", lambda _: [Encoded([], [])]
            return
        examples = answers.examples(self._renderer, self._renderer.guarded(chat))
        for what in left_out(self._renderer, chat):
            self._note(row.file, row.line, f"chat(s) with {what} that the template leaves out")
        if any(m["role"] == "user" and not m["content"].strip() for m in chat.messages):
            self._note(row.file, row.line, "chat(s) with a blank prompt, which are trained as they are")
        if GUARD in examples[-1].text:
            self._note(
                row.file, row.line, "chat(s) that spell a special token, which is trained as plain text"
            )
        if len(examples) > 1:
            self._note(
                row.file,
                row.line,
                "chat(s) that became several examples, so that each answer has the prompt and the end that "
                "it has at inference",
            )
        for example in examples:
            self._openings.update(answer.opening for answer in example.answers)
            yield row.as_text(example.text, "the chat"), functools.partial(self._labelled, example)

    def encode_all(self, texts: list[str]) -> list[Any]:
        return self._tokenizer.backend.encode_batch(texts, add_special_tokens=False)

    def _labelled(self, rendered: Rendered, encoding: Any) -> list[Encoded]:
        if GUARD in rendered.text:
            return [self._labelled_slowly(rendered)]
        ids = self._tokenizer.known(encoding.ids)
        labels = [NO_LOSS] * len(ids)
        for _, start, end, _ in rendered.answers:
            first, last = encoding.char_to_token(start), encoding.char_to_token(end - 1)
            if not (
                first
                and last
                and encoding.token_to_chars(first - 1)[1] == start == encoding.token_to_chars(first)[0]
                and not self._tokenizer.splits_space_before(rendered.text, start)
            ):
                return [self._labelled_slowly(rendered)]
            labels[first : last + 1] = ids[first : last + 1]
        return [Encoded(ids, labels)]

    def _labelled_slowly(self, rendered: Rendered) -> Encoded:
        ids, offsets = self._tokenizer.encode_rendered(rendered)
        starts, ends = [a for a, _ in offsets], [b for _, b in offsets]
        labels = [NO_LOSS] * len(ids)
        for answer in rendered.answers:
            tokens = slice(bisect.bisect_right(ends, answer.start), bisect.bisect_left(starts, answer.end))
            labels[tokens] = ids[tokens]
        return Encoded(ids, labels)
