"""Renders chats with a template, and finds the answers in the result."""

import functools
import importlib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tpu_tune.data.chats import Chat, Message
from tpu_tune.errors import UserError

GUARD = "\ufdd0"
"""Unicode keeps this character for internal use. It splits the special tokens that a message spells."""

_PROBE = f"Probe{GUARD}7"
_USER, _ANSWER = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]
    """The characters of each trained answer, up to and including its end token."""
    is_opened: bool
    """Whether the template's `opening` stands before the last answer."""


class Renderer:
    """`added` says of each added token whether it is special. `ends` are the model's end tokens."""

    def __init__(
        self, template: str, names: Mapping[str, Any], added: Mapping[str, bool], ends: Sequence[str]
    ) -> None:
        self.template, self._names, self._ends = template, names, ends
        self._added = {token: special for token, special in added.items() if token.strip()}
        self._added |= dict.fromkeys(ends, True)
        # It renders in Jinja's sandbox, and is what apply_chat_template calls.
        self._jinja = importlib.import_module("transformers.utils.chat_template_utils").render_jinja_template

    def render(self, messages: Sequence[Message], tools: Any = None, open_answer: bool = False) -> str:
        try:
            return self._jinja(
                [messages],
                tools,
                chat_template=self.template,
                add_generation_prompt=open_answer,
                **self._names,
            )[0][0]
        except Exception as error:  # A template can do whatever raises in Python.
            raise UserError(
                f"The chat template refuses this chat: {error}. Change the chat, or the --chat-template."
            ) from None

    def guarded(self, chat: Chat) -> Chat:
        """`chat` with a GUARD inside each special token that its text spells."""
        anywhere, in_answers = self._forgeries
        messages = [_guard(m, in_answers if m["role"] == "assistant" else anywhere) for m in chat.messages]
        return Chat(messages, chat.tools and _guard(chat.tools, anywhere), chat.untrained)

    def with_answers(self, chat: Chat) -> Rendered:
        if chat.messages[0]["role"] == "assistant":
            raise UserError("The chat starts with an answer. Put a user message before it.")
        text = self.render(chat.messages, chat.tools)
        answers, is_opened = [], False
        for index, message in enumerate(chat.messages):
            if message["role"] == "assistant" and index not in chat.untrained:
                start = self._start(text, chat, index)
                is_opened = bool(self.opening.strip()) and text.startswith(self.opening, start)
                start += len(self.opening) * is_opened
                answers.append((start, self._end(text, chat, index, start)))
        if not self.turn_end:  # The template has no end token, and the model must still learn to stop.
            text = text[: answers[-1][1]] + self._ends[0]
            answers[-1] = (answers[-1][0], len(text))
        return Rendered(text, answers, is_opened)

    @functools.cached_property
    def turn_end(self) -> str | None:
        """The first marker token that the template writes after an answer."""
        found = _any_of(self._added).search(self.render([_USER, _ANSWER]).rpartition(_PROBE)[2])
        return found[0] if found else None

    @functools.cached_property
    def opening(self) -> str:
        """What the template writes between a prompt and a plain last answer."""
        prompt, before = (
            self.render([_USER], open_answer=True),
            self.render([_USER, _ANSWER]).partition(_PROBE)[0],
        )
        return before[len(prompt) :] if before.startswith(prompt) else ""

    def _start(self, text: str, chat: Chat, index: int) -> int:
        messages = chat.messages
        before = self.render(messages[:index], chat.tools, open_answer=True)
        if not text.startswith(before):  # Such as Qwen3's, which drops earlier thoughts as a chat grows.
            variant = self.render([*messages[:index], _ANSWER, *messages[index + 1 :]], chat.tools)
            before = variant.partition(_PROBE)[0].removesuffix(self.opening)
            if _PROBE not in variant or not text.startswith(before):
                raise _lost()
        return len(before)

    def _end(self, text: str, chat: Chat, index: int, start: int) -> int:
        is_last = index == len(chat.messages) - 1
        answered = text if is_last else self.render(chat.messages[: index + 1], chat.tools)
        is_stable = text.startswith(answered)
        if is_stable and self.turn_end and (end := answered.rfind(self.turn_end, start)) >= 0:
            return end + len(self.turn_end)
        if found := self._stops.search(answered if is_stable else text, start):
            return found.end()
        if not is_stable:
            raise _lost()
        return len(answered)

    @functools.cached_property
    def _stops(self) -> re.Pattern[str]:
        return _any_of({*self._ends, self.turn_end or self._ends[0]})

    @functools.cached_property
    def _forgeries(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """An answer may use the tokens that its template speaks of but marks no turn with, as for tools."""
        turns = self.render([_USER, _ANSWER, _USER])
        structure = {t for t in self._added if t in turns} | set(self._ends)
        special = structure | {token for token, is_special in self._added.items() if is_special}
        return _any_of(special), _any_of({t for t in special if t in structure or t not in self.template})


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def _guard(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        if GUARD in value:
            raise UserError(
                "A message holds U+FDD0, which Unicode does not allow in exchanged text. Remove it."
            )
        return tokens.sub(lambda found: found[0][0] + GUARD + found[0][1:], value)
    if isinstance(value, dict):
        return {_guard(key, tokens): _guard(inner, tokens) for key, inner in value.items()}
    return [_guard(inner, tokens) for inner in value] if isinstance(value, list) else value


def _lost() -> UserError:
    return UserError(
        "The chat template changes earlier turns so much that the answers cannot be found. Give another "
        "--chat-template, or the rows as input_ids and labels."
    )
