"""A row as the stages see it."""

import dataclasses
import json
import re
from dataclasses import dataclass
from functools import cached_property

from tpu_tune.config.settings import ColumnSettings
from tpu_tune.data.chat.messages import Message, read_chat
from tpu_tune.data.formats.dataset_format import (
    ALPACA_EXTRAS,
    CONTEXTS,
    DatasetFormat,
    detect_format,
    is_header,
)
from tpu_tune.data.readers.rows import Row, own_spelling, plain_name

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_CHUNK = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def words(text: str) -> list[str]:
    """In lower case, without punctuation."""
    return _WORD.findall(text.casefold())


def chunks(text: str) -> list[str]:
    """What stands between spaces, in lower case. Punctuation counts, as it does in code."""
    text = text.casefold()
    return text.split() if text.isascii() else _CHUNK.findall(text)


@dataclass
class Document:
    row: Row
    text: str
    """For a chat, its messages apart from the system's, which many chats share."""
    prompt: str
    """A chat's questions, or all of a text."""
    identity: str
    """All that would be trained on."""
    system: str = ""
    answers: str | None = None
    """What follows a chat's questions: its answers, tool calls and their results."""
    context: str = ""
    """The passage that a chat is about. Its `text` and its `prompt` begin with it."""

    @classmethod
    def of(cls, row: Row, data_format: DatasetFormat) -> "Document":
        if data_format.kind == "text":
            return cls(row, *[row.text(data_format.columns[0])] * 3)
        chat = read_chat(row, data_format)
        context = context_of(row, data_format)

        def said_by(*roles: str) -> str:
            return "\n".join(_text_of(message) for message in chat.messages if message["role"] in roles)

        return cls(
            row,
            text=context + said_by("user", "assistant", "tool"),
            prompt=context + said_by("user"),
            identity=json.dumps([context, *chat[:2]]),
            system=said_by("system"),
            answers=said_by("assistant", "tool"),
            context=context,
        )

    @property
    def place(self) -> str:
        return self.row.file.place(self.row.line)

    @cached_property
    def words(self) -> list[str]:
        return words(self.text)


def format_beside_context(row: Row, settings: ColumnSettings) -> DatasetFormat:
    """The shape that the other columns have, where they have one."""
    others = {name: cell for name, cell in row.cells.items() if plain_name(name) not in CONTEXTS}
    if is_header(settings, others):
        row = dataclasses.replace(row, cells=others)
    return detect_format(row, settings)


def context_of(row: Row, data_format: DatasetFormat) -> str:
    """What a chat's messages do not have already, with a line end after each column."""
    in_messages = data_format.columns + (ALPACA_EXTRAS if data_format.kind == "Alpaca" else ())
    context = ""
    for name in CONTEXTS:
        cell = row.optional(name)
        if cell and not own_spelling(name, in_messages):
            text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)
            context += row.as_text(text, f"'{name}'") + "\n"
    return context


def _text_of(message: Message) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["content"] + (json.dumps(calls) if calls else "")
