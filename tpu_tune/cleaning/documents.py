"""A row as the stages see it."""

import json
import re
from dataclasses import dataclass
from functools import cached_property

from tpu_tune.data.chats import read_chat
from tpu_tune.data.rows import Row
from tpu_tune.data.shapes import Shape

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_CHUNK = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def words(text: str) -> list[str]:
    """In lower case, without punctuation."""
    return _WORD.findall(text.casefold())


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

    @classmethod
    def of(cls, row: Row, shape: Shape) -> "Document":
        if shape.kind == "text":
            return cls(row, *[row.text(shape.columns[0])] * 3)
        chat = read_chat(row, shape)
        turns = [
            m["content"] + (json.dumps([c["function"] for c in m["tool_calls"]]) if "tool_calls" in m else "")
            for m in chat.messages
            if m["role"] != "system"
        ]
        prompt, system = (
            "\n".join(m["content"] for m in chat.messages if m["role"] == r) for r in ("user", "system")
        )
        return cls(row, "\n".join(turns), prompt, json.dumps(chat[:2]), system)

    @property
    def place(self) -> str:
        return self.row.file.place(self.row.line)

    @cached_property
    def words(self) -> list[str]:
        return words(self.text)

    @property
    def chunks(self) -> list[str]:
        """What stands between spaces, in lower case. Punctuation counts, as it does in code."""
        text = self.text.casefold()
        return text.split() if text.isascii() else _CHUNK.findall(text)
