"""Learns what a chat template writes around an answer, by rendering a few short probe chats."""

import difflib
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tpu_tune.data.chat.channels import GEMMA_4, HARMONY, THOUGHT_OPENING
from tpu_tune.data.chat.messages import Message

ESCAPE = "\ufdd0"
"""A Unicode noncharacter. Put inside a special token's text, it makes that tokenize as plain text."""
PROBE = f"Probe{ESCAPE}7"
PROBE_ANSWER = {"role": "assistant", "content": PROBE}
REASONING_TAG = re.compile("think|thought|reasoning", re.IGNORECASE)
"""Matches the name of a tag that opens or closes a reasoning block, such as <think>."""

_FIRST, _SECOND = f"Probe{ESCAPE}1", f"Probe{ESCAPE}2"
_OPENS_REASONING = re.compile(rf"([<\[][\w:]*(?:{REASONING_TAG.pattern})\w*[>\]])\s*\Z", re.IGNORECASE)
_CLOSES_REASONING = re.compile(
    rf"([<\[]/[\w:]*(?:{REASONING_TAG.pattern})\w*[>\]]|>thought\s*<[^<>]+>)\s*\Z", re.IGNORECASE
)
_PIECES = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class TemplateStyle:
    turn_end: str | None
    """The marker token with which the template ends an answer."""
    stop: str
    """The token that ends an answer for which the template writes none."""
    stops: re.Pattern[str]
    """Matches every token that stops generation."""
    lead: str
    """What the template writes before a last answer, beyond what it shares with the generation prompt."""
    opening: str
    """Untrained text between the generation prompt and an answer, such as an empty reasoning block."""
    empty_reasoning: tuple[str, str] | None
    """The empty reasoning block before a last answer, and what replaces it before an earlier one."""
    sample: str
    """A rendered chat that has every turn marker."""

    @classmethod
    def probed(
        cls, render: Callable[[list[Message], bool], str], markers: Collection[str], ends: Sequence[str]
    ) -> "TemplateStyle":
        """`render` takes messages and `add_generation_prompt`. `markers` are the tokenizer's added tokens,
        and `ends` the model's end tokens.
        """
        first, second = ({"role": "user", "content": text} for text in (_FIRST, _SECOND))
        sample = render([first, PROBE_ANSWER, second], False)
        prompt = render([first], True).rpartition(_FIRST)[2]
        before, after = _around_answer(render([first, PROBE_ANSWER], False))
        before_earlier, after_earlier = _around_answer(sample)

        lead = _lead(prompt, before)
        opening = lead if before.startswith(prompt) else adapted_to_prompt(prompt, lead, PROBE_ANSWER)
        # A space belongs to the answer's first token, and a channel is the model's own choice.
        if not opening.strip() or opening.startswith(HARMONY.opening):
            opening = ""
        empty_reasoning = _empty_reasoning(prompt + opening, before_earlier)

        turn_end = _turn_end(after, after_earlier.partition(_SECOND)[0], before, any_of(markers), ends)
        stop = turn_end or ends[0]
        return cls(turn_end, stop, any_of({*ends, stop}), lead, opening, empty_reasoning, sample)


def closes_reasoning(prompt: str) -> bool:
    """Whether `prompt` ends with the closing tag of a reasoning block."""
    return bool(_CLOSES_REASONING.search(prompt[-100:]))


def adapted_to_prompt(prompt: str, written: str, answer: Message) -> str:
    """Adapts what the template wrote for `answer`, so that it can follow the generation prompt.

    If the prompt opens a reasoning block, the answer closes that, after its own reasoning if it has any.
    """
    if prompt.endswith(THOUGHT_OPENING):
        has_reasoning = written.startswith(THOUGHT_OPENING)
        return written.removeprefix(THOUGHT_OPENING) if has_reasoning else GEMMA_4.channel_end + written
    found = _OPENS_REASONING.search(prompt[-100:])
    if not found:
        return written
    tag = found[1]
    closing = f"{tag[0]}/{tag[1:]}"
    if closing in written:
        return written.lstrip().removeprefix(tag).lstrip("\n")
    in_text = answer["content"].rpartition(closing)[0].lstrip().removeprefix(tag)
    reasoning = answer.get("reasoning_content", in_text).strip()
    block = f"{reasoning}\n{closing}" if reasoning else closing
    return block + "\n\n" + written.lstrip("\n")


def sample_tools(name: str) -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
    function = {"name": name, "description": "A tool", "parameters": parameters}
    return [{"type": "function", "function": function}]


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """A pattern that matches any of `tokens`, the longest first."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def _around_answer(text: str) -> tuple[str, str]:
    """What stands between the first question and the answer, and all after the answer."""
    before, _, after = text.partition(PROBE)
    return before.rpartition(_FIRST)[2], after


def _lead(prompt: str, before: str) -> str:
    """What `before` has after the last tags and words that it shares with `prompt`."""
    if before.startswith(prompt):
        return before.removeprefix(prompt)
    a, b = _PIECES.findall(prompt[-1000:]), _PIECES.findall(before[-1000:])
    shared_end = 0
    for a_start, b_start, size in difflib.SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks():
        if a_start == b_start == 0 or "".join(b[b_start : b_start + size]).strip():
            shared_end = b_start + size
    return "".join(b[shared_end:])


def _empty_reasoning(before_last: str, before_earlier: str) -> tuple[str, str] | None:
    """The endings in which the two texts differ, if those hold only reasoning tags and white space."""
    last, earlier = _PIECES.findall(before_last), _PIECES.findall(before_earlier)
    shared = len(_shared_start(last, earlier))
    different = [piece for piece in last[shared:] + earlier[shared:] if piece.strip()]
    has_words = any(
        len(piece) == 1 or piece.isalnum() for piece in different if not REASONING_TAG.search(piece)
    )
    if has_words or (different and not REASONING_TAG.search("".join(different))):
        return None
    return "".join(last[shared:]), "".join(earlier[shared:])


def _shared_start(one: list[str], other: list[str]) -> list[str]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [item for item, _ in pairs]


def _turn_end(
    after_last: str, after_earlier: str, after_question: str, markers: re.Pattern[str], ends: Sequence[str]
) -> str | None:
    """The marker that ends an answer. Others after it may close only a part of it, or the whole chat."""
    found = markers.findall(after_last)
    candidates = _shared_start(found, markers.findall(after_earlier)) or found
    for preferred in (ends, markers.findall(after_question)[:1]):
        for marker in candidates:
            if marker in preferred:
                return marker
    return candidates[-1] if candidates else None
