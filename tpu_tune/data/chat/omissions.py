"""Finds what a template would leave out of a chat, by rendering one of the same form with marks for text."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tpu_tune.data.chat import answers
from tpu_tune.data.chat.messages import Chat, Message
from tpu_tune.data.chat.rendering import Renderer
from tpu_tune.data.chat.template_style import closes_thought, sample_tools
from tpu_tune.errors import UserError

_MARK = re.compile(r"mark(\d+)x")
_BESIDE_CALLS = "text beside tool calls"
# A template without a place for these is not at fault, so they are reported and not refused.
_OPTIONAL = ("thoughts", "names")
# A model does not see these again once it has written them.
_FLEETING = ("thoughts", _BESIDE_CALLS)


class _Form(NamedTuple):
    role: str
    has_text: bool
    has_thought_in_text: bool
    has_thought: bool
    has_name: bool
    calls: int


class _Mark(NamedTuple):
    text: str
    what: str
    message: int
    """Its index in the chat. Tools come before all."""


def left_out(renderer: Renderer, chat: Chat) -> list[str]:
    """The optional things that training drops. Refuses a chat that would lose anything else."""
    return _left_out(renderer, _forms(chat), bool(chat.tools), chat.untrained)


def check_prompt(renderer: Renderer, chat: Chat) -> None:
    """Refuses a chat whose prompt would lose anything but what is optional."""
    marked, marks = _marked(_forms(chat), bool(chat.tools))
    text = renderer.render(marked.messages, marked.tools, open_answer=True)
    _optional([mark.what for mark in marks if mark.text not in text and mark.what not in _FLEETING])


@functools.lru_cache(maxsize=1024)
def _left_out(
    renderer: Renderer, forms: tuple[_Form, ...], has_tools: bool, untrained: frozenset[int]
) -> list[str]:
    marked, marks = _marked(forms, has_tools)
    examples = answers.examples(renderer, marked._replace(untrained=untrained))
    optional = _optional([what for example in examples for what in _missing(example, marks)])
    for example in examples:
        for answer in example.answers:
            _check_trained(example.text, answer, marks)
    return optional


def _missing(example: answers.Rendered, marks: list[_Mark]) -> Iterator[str]:
    trained = {answer.message: example.text[answer.start : answer.end] for answer in example.answers}
    last = example.answers[-1].message
    for mark in marks:
        if mark.message in trained and mark.what != "names":
            if mark.text not in trained[mark.message]:
                yield mark.what
        elif mark.message <= last and mark.what not in _FLEETING and mark.text not in example.text:
            yield mark.what


def _check_trained(text: str, answer: answers.Answer, marks: list[_Mark]) -> None:
    for found in _MARK.findall(text, answer.start, answer.end):
        mark = marks[int(found)]
        if mark.message != answer.message:
            raise UserError(
                f"The chat template prints this chat's {mark.what} inside an answer, where they would be "
                "trained. Give another --chat-template."
            )
        if mark.what == "thoughts" and closes_thought(text[: answer.start]):
            raise UserError(answers.SECOND_THOUGHT)


def _optional(missing: list[str]) -> list[str]:
    missing = list(dict.fromkeys(missing))
    if lost := [what for what in missing if what not in _OPTIONAL]:
        raise UserError(
            f"The chat template would leave out this chat's {' and '.join(lost)}. Give one that prints "
            "them: --chat-template chatml, plain, or a Jinja file."
        )
    return missing


def _forms(chat: Chat) -> tuple[_Form, ...]:
    return tuple(map(_form, chat.messages))


def _form(message: Message) -> _Form:
    role, text = message["role"], message["content"]
    thought = ""
    if role == "assistant":
        thought, _, text = text.rpartition("</think>")
    return _Form(
        role,
        has_text=bool(text.strip()),
        has_thought_in_text=bool(thought.replace("<think>", "").strip()),
        has_thought="reasoning_content" in message,
        has_name="name" in message and role != "tool",
        calls=len(message.get("tool_calls", ())),
    )


def _marked(forms: tuple[_Form, ...], has_tools: bool) -> tuple[Chat, list[_Mark]]:
    marks: list[_Mark] = []
    messages: list[Message] = []

    def mark(what: str) -> str:
        marks.append(_Mark(f"mark{len(marks)}x", what, -1 if what == "tools" else len(messages)))
        return marks[-1].text

    for form in forms:
        message: Message = {"role": form.role, "content": ""}
        if form.has_thought_in_text:
            message["content"] += f"<think>{mark('thoughts')}</think>"
        if form.has_text:
            message["content"] += mark(_BESIDE_CALLS if form.calls else f"{form.role} messages")
        if form.has_thought:
            message["reasoning_content"] = mark("thoughts")
        if form.has_name:
            message["name"] = mark("names")
        if form.role == "tool":
            message |= {"name": "tool", "tool_call_id": "call00001"}
        for _ in range(form.calls):
            function = {"name": mark("tool calls"), "arguments": {"a": mark("tool calls")}}
            call = {"id": "call00001", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        messages.append(message)
    return Chat(messages, sample_tools(mark("tools")) if has_tools else None), marks
