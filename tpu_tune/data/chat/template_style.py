"""Learns what a template writes around an answer, by rendering a few short chats."""

import difflib
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tpu_tune.data.chat.messages import Message

GUARD = "\ufdd0"
"""Unicode keeps this character for internal use. It splits the special tokens that a message spells."""
PROBE = f"Probe{GUARD}7"
PROBE_ANSWER = {"role": "assistant", "content": PROBE}
THOUGHT = re.compile("think|thought|reasoning", re.IGNORECASE)
"""Is in the name of a tag that opens or closes a thought."""

_FIRST, _SECOND = f"Probe{GUARD}1", f"Probe{GUARD}2"
_OPEN_THOUGHT = re.compile(rf"([<\[][\w:]*(?:{THOUGHT.pattern})\w*[>\]])\s*\Z", re.IGNORECASE)
_CLOSED_THOUGHT = re.compile(
    rf"([<\[]/[\w:]*(?:{THOUGHT.pattern})\w*[>\]]|>thought\s*<[^<>]+>)\s*\Z", re.IGNORECASE
)
_PIECES = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class Style:
    turn_end: str | None
    """The marker token with which the template ends an answer."""
    stop: str
    """The token that ends an answer for which the template writes none."""
    stops: re.Pattern[str]
    lead: str
    """What it writes before a plain last answer, after all that it also writes in a prompt."""
    opening: str
    """What stands between a prompt and a plain answer, such as an empty thought. It is not trained."""
    empty_thoughts: tuple[str, str] | None
    """An empty thought before the last answer, and what stands in its place before an earlier one."""
    sample: str
    """A chat with all the markers of turns."""

    @classmethod
    def probed(
        cls, render: Callable[[list[Message], bool], str], markers: Collection[str], ends: Sequence[str]
    ) -> "Style":
        first, second = ({"role": "user", "content": text} for text in (_FIRST, _SECOND))
        sample = render([first, PROBE_ANSWER, second], False)
        prompt = render([first], True).rpartition(_FIRST)[2]
        before, after = _around_answer(render([first, PROBE_ANSWER], False))
        before_earlier, after_earlier = _around_answer(sample)

        lead = _lead(prompt, before)
        opening = lead if before.startswith(prompt) else continued(prompt, lead, PROBE_ANSWER)
        opening = opening if opening.strip() else ""  # A space belongs to the answer's first token.
        empty_thoughts = _empty_thoughts(prompt + opening, before_earlier)

        turn_end = _turn_end(after, after_earlier.partition(_SECOND)[0], before, any_of(markers), ends)
        stop = turn_end or ends[0]
        return cls(turn_end, stop, any_of({*ends, stop}), lead, opening, empty_thoughts, sample)


def closes_thought(prompt: str) -> bool:
    return bool(_CLOSED_THOUGHT.search(prompt[-100:]))


def continued(prompt: str, written: str, answer: Message) -> str:
    """Fits what the template wrote for `answer` to a prompt that it did not write it after.

    If the prompt opens a thought, the answer closes it, after its own thought if it has one.
    """
    found = _OPEN_THOUGHT.search(prompt[-100:])
    if not found:
        return written
    tag = found[1]
    closing = f"{tag[0]}/{tag[1:]}"
    if closing in written:
        return written.lstrip().removeprefix(tag).lstrip("\n")
    in_text = answer["content"].rpartition(closing)[0].lstrip().removeprefix(tag)
    thought = answer.get("reasoning_content", in_text).strip()
    return (f"{thought}\n" if thought else "") + f"{closing}\n\n" + written.lstrip("\n")


def sample_tools(name: str) -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
    function = {"name": name, "description": "A tool", "parameters": parameters}
    return [{"type": "function", "function": function}]


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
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


def _empty_thoughts(before_last: str, before_earlier: str) -> tuple[str, str] | None:
    """The ends in which the two differ, if those are no more than a thought's tags."""
    last, earlier = _PIECES.findall(before_last), _PIECES.findall(before_earlier)
    shared = len(_shared_start(last, earlier))
    different = [piece for piece in last[shared:] + earlier[shared:] if piece.strip()]
    has_words = any(len(piece) == 1 or piece.isalnum() for piece in different if not THOUGHT.search(piece))
    if has_words or (different and not THOUGHT.search("".join(different))):
        return None
    return "".join(last[shared:]), "".join(earlier[shared:])


def _shared_start(one: list[str], other: list[str]) -> list[str]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [item for item, _ in pairs]


def _turn_end(
    after_last: str, after_earlier: str, after_question: str, markers: re.Pattern[str], ends: Sequence[str]
) -> str | None:
    """Picks one of the markers after an answer. Some close only a part of it, and some the whole chat."""
    found = markers.findall(after_last)
    candidates = _shared_start(found, markers.findall(after_earlier)) or found
    for preferred in (ends, markers.findall(after_question)[:1]):
        for marker in candidates:
            if marker in preferred:
                return marker
    return candidates[-1] if candidates else None
