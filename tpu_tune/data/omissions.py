"""Finds what a template would leave out of a chat, by rendering one of the same form with marks for text."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from tpu_tune.data.chats import Chat, Message
from tpu_tune.data.rendering import Renderer
from tpu_tune.errors import UserError

# Templates leave these out by design, so they are reported and not refused.
_OPTIONAL = ("thoughts", "names")


class _Form(NamedTuple):
    role: str
    has_text: bool
    has_thought_in_text: bool
    has_thought: bool
    has_name: bool
    calls: int


def left_out(renderer: Renderer, chat: Chat) -> list[str]:
    """The optional things that the template drops. Refuses a chat that would lose anything else."""
    forms = tuple(
        _Form(
            m["role"],
            bool(m["content"].strip()),
            m["role"] == "assistant" and "</think>" in m["content"],
            "reasoning_content" in m,
            "name" in m and m["role"] != "tool",
            len(m.get("tool_calls", ())),
        )
        for m in chat.messages
    )
    missing = _missing(renderer, forms, bool(chat.tools))
    if lost := [what for what in missing if what not in _OPTIONAL]:
        raise UserError(
            f"The chat template would leave out this chat's {' and '.join(lost)}. Give one that prints "
            "them: --chat-template chatml, plain, or a Jinja file."
        )
    return missing


@functools.lru_cache(maxsize=1024)
def _missing(renderer: Renderer, forms: tuple[_Form, ...], has_tools: bool) -> list[str]:
    marks: dict[str, str] = {}
    numbers = itertools.count()

    def mark(what: str) -> str:
        marks[name := f"mark{next(numbers)}x"] = what
        return name

    def fields(form: _Form) -> Iterator[tuple[str, Any]]:
        thought = f"<think>{mark('thoughts')}</think>" if form.has_thought_in_text else ""
        what = "text beside tool calls" if form.calls else f"{form.role} messages"
        yield from (("role", form.role), ("content", thought + (mark(what) if form.has_text else "")))
        if form.has_thought:
            yield "reasoning_content", mark("thoughts")
        if form.has_name:
            yield "name", mark("names")
        if form.role == "tool":
            yield from (("name", "tool"), ("tool_call_id", "call00001"))
        if form.calls:
            calls = [
                {"name": mark("tool calls"), "arguments": {"a": mark("tool calls")}}
                for _ in range(form.calls)
            ]
            yield "tool_calls", [{"id": "call00001", "type": "function", "function": call} for call in calls]

    messages: list[Message] = [dict(fields(form)) for form in forms]
    tools = None
    if has_tools:
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
        function = {"name": mark("tools"), "description": "A tool", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
    text = renderer.render(messages, tools)
    return list(dict.fromkeys(what for name, what in marks.items() if name not in text))
