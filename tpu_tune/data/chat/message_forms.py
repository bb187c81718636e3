"""Hands a template reasoning and tool calls in the form that it reads, which probe chats reveal."""

import functools
import json
from collections.abc import Callable

from tpu_tune.data.chat.messages import Message
from tpu_tune.data.chat.template_style import PROBE

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_AS_A_PART = "content"


class MessageForms:
    """`render` gives the template's text for a chat that ends with this answer, or None if it refuses."""

    def __init__(self, render: Callable[[Message], str | None]) -> None:
        self._render = render

    def adapted(self, message: Message) -> Message:
        if "tool_calls" in message and self._takes_arguments_as_text:
            message = _with_arguments_as_text(message)
        if "reasoning_content" in message and message["role"] == "assistant":
            message = _with_reasoning_in(self._reasoning_field, message)
        return message

    @functools.cached_property
    def _reasoning_field(self) -> str:
        """gpt-oss reads `thinking`, and Mistral's reasoning models a part of the content."""
        answer = {"role": "assistant", "content": "Yes.", "reasoning_content": PROBE}
        for field in (*_REASONING_FIELDS, _AS_A_PART):
            text = self._render(_with_reasoning_in(field, answer)) or ""
            if PROBE in text and f'"{PROBE}"' not in text:  # In quotes, the parts were printed as JSON.
                return field
        return _REASONING_FIELDS[0]

    @functools.cached_property
    def _takes_arguments_as_text(self) -> bool:
        """DeepSeek's templates fail on an object."""
        call = {"id": "call00001", "type": "function", "function": {"name": "look_up", "arguments": {"a": 1}}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        return self._render(answer) is None and self._render(_with_arguments_as_text(answer)) is not None


def _with_reasoning_in(field: str, answer: Message) -> Message:
    answer = dict(answer)
    reasoning = answer.pop("reasoning_content")
    if field != _AS_A_PART:
        return answer | {field: reasoning}
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": answer["content"]}]
    return answer | {"content": parts}


def _with_arguments_as_text(answer: Message) -> Message:
    calls = []
    for call in answer["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return answer | {"tool_calls": calls}
