"""The chat formats that write an answer in channels: gpt-oss's harmony, and Gemma 4's."""

import json
import re
from typing import NamedTuple


class ChannelFormat(NamedTuple):
    opening: str
    """The token that opens a channel, by which a template is known to have this format."""
    markers: tuple[str, ...]
    """The tokens that divide and end an answer. A chat without reasoning or tools shows only some."""
    call_end: str
    """It ends an answer that calls a tool, so generation stops there."""
    channel_end: str
    """It ends a channel within an answer, so generation goes on."""


HARMONY = ChannelFormat(
    "<|channel|>", ("<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"), "<|call|>", "<|end|>"
)
GEMMA_4 = ChannelFormat(
    "<|channel>", ("<|channel>", "<channel|>", "<|tool_response>"), "<|tool_response>", "<channel|>"
)

THOUGHT_OPENING = "<|channel>thought\n"
_HARMONY_PROMPT_END = "<|start|>assistant"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_LEADING_REASONING = (
    re.compile(r"\s*<\|channel>thought\s(.*?)<channel\|>", re.DOTALL),
    re.compile(
        r"\s*<\|channel\|>analysis<\|message\|>(.*?)<\|end\|><\|start\|>assistant<\|channel\|>final<\|message\|>",
        re.DOTALL,
    ),
)


def format_of(template: str) -> ChannelFormat | None:
    return next((one for one in (HARMONY, GEMMA_4) if one.opening in template), None)


def split_reasoning(content: str) -> tuple[str, str]:
    """The reasoning channel that an answer in a data set starts with, if any, and the rest of it."""
    for pattern in _LEADING_REASONING:
        if found := pattern.match(content):
            return found[1].strip(), content[found.end() :]
    return "", content


def without_channels(prompt: str, written: str) -> str:
    """What a model has `written` after `prompt`, with its reasoning in <think> tags, as others have it."""
    if prompt.endswith(_HARMONY_PROMPT_END) and "<|message|>" in written:
        return "\n\n".join(filter(None, _harmony_parts(written)))
    if prompt.endswith(THOUGHT_OPENING):
        written = THOUGHT_OPENING + written
    if not written.startswith(THOUGHT_OPENING):
        return written
    reasoning, closing, answer = written.removeprefix(THOUGHT_OPENING).partition(GEMMA_4.channel_end)
    return "\n\n".join(filter(None, (_reasoning_block(reasoning, is_closed=bool(closing)), answer)))


def settled(prompt: str, written: str) -> str:
    """The start of `without_channels` that stays the same, whatever is written next."""
    if prompt.endswith(_HARMONY_PROMPT_END):
        header, _, text = written.rpartition(HARMONY.channel_end)[2].partition("<|message|>")
        if _RECIPIENT.search(header) or not text:  # A call is shown once it is whole.
            written = "".join(written.rpartition(HARMONY.channel_end)[:2])
    elif THOUGHT_OPENING.startswith(written):
        return ""
    shown = without_channels(prompt, written)
    return shown if shown == written else shown.rstrip()


def _harmony_parts(written: str) -> list[str]:
    """Each part is a header, <|message|> and a text. A header that was cut off has no text to show."""
    parts, messages = [], written.split(HARMONY.channel_end)
    for number, message in enumerate(messages, start=1):
        header, _, text = message.partition("<|message|>")
        if recipient := _RECIPIENT.search(header):
            name = json.dumps(recipient[1], ensure_ascii=False)
            parts.append(f'<tool_call>\n{{"name": {name}, "arguments": {text}}}\n</tool_call>')
        elif f"{HARMONY.opening}analysis" in header:
            parts.append(_reasoning_block(text, is_closed=number < len(messages)))
        else:
            parts.append(text)
    return parts


def _reasoning_block(reasoning: str, is_closed: bool) -> str:
    if not reasoning.strip():
        return ""
    return f"<think>\n{reasoning.strip()}" + ("\n</think>" if is_closed else "")
