"""Renders chats with a template, and keeps their text from spelling the template's own tokens."""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_tune.data.chat.messages import Chat, Message
from tpu_tune.data.chat.sandbox import Overrun, Sandbox
from tpu_tune.data.chat.template_style import GUARD, THOUGHT, Style, any_of, sample_tools
from tpu_tune.errors import UserError

CHAT_LIMIT = 6_000_000
"""Characters in a chat: six for each of a million positions. Tokenizing takes 200 bytes for each."""


class Renderer:
    """`added` says of each added token whether it is special. `ends` are the model's end tokens."""

    def __init__(
        self, template: str, names: Mapping[str, Any], added: Mapping[str, bool], ends: Sequence[str]
    ) -> None:
        self.template, self._names, self._ends = template, names, ends
        self._added = {token: special for token, special in added.items() if token.strip()}
        self._added |= dict.fromkeys(ends, True)
        self._style = functools.cache(self._find_style)

    def render(self, messages: Sequence[Message], tools: Any = None, open_answer: bool = False) -> str:
        return self._render(messages, tools or self._no_tools, open_answer)

    def style(self, chat: Chat) -> Style:
        """How the template writes answers in chats that begin like this one."""
        return self._style(chat.messages[0]["role"] == "system", bool(chat.tools))

    @functools.cached_property
    def styles(self) -> list[Style]:
        """The simplest first. Some templates demand a system message or tools, and some refuse them."""
        styles, refusals = [], []
        for has_tools, has_system in itertools.product((False, True), repeat=2):
            try:
                styles.append(self._style(has_system, has_tools))
            except Overrun:
                raise
            except UserError as refusal:
                refusals.append(refusal)
        if not styles:
            raise refusals[0]
        return styles

    def check(self) -> None:
        """Refuses a template that takes no chat at all."""
        _ = self.styles

    @property
    def turn_ends(self) -> list[str]:
        return list(dict.fromkeys(style.turn_end for style in self.styles if style.turn_end))

    def guarded(self, chat: Chat) -> Chat:
        """`chat` with a GUARD inside each special token that its text spells."""
        if _length(chat) > CHAT_LIMIT:
            raise UserError(f"The chat is over the limit of {CHAT_LIMIT:,} characters. Split it.")
        anywhere, in_answers = self._forgeries
        messages = [_guard(m, in_answers if m["role"] == "assistant" else anywhere) for m in chat.messages]
        return Chat(messages, chat.tools and _guard(chat.tools, anywhere), chat.untrained)

    @functools.cached_property
    def _sandbox(self) -> Sandbox:
        return Sandbox(self.template)

    def _render(self, messages: Sequence[Message], tools: Any, open_answer: bool) -> str:
        try:
            return self._sandbox.render(messages, tools, add_generation_prompt=open_answer, **self._names)
        except Overrun:
            raise
        except Exception as error:  # A template can do whatever raises in Python.
            raise UserError(
                f"The chat template refuses this chat: {str(error)[:500]}. Change the chat, or the "
                "--chat-template."
            ) from None

    @functools.cached_property
    def _no_tools(self) -> list[Any] | None:
        """None, as in transformers, unless the template loops over its tools without looking."""
        choices: list[list[Any] | None] = [None, []]
        for tools in choices:
            try:
                self._render([{"role": "user", "content": "Hello"}], tools, open_answer=True)
            except Overrun:
                raise
            except UserError:
                continue
            return tools
        return None

    def _find_style(self, has_system: bool, has_tools: bool) -> Style:
        system = [{"role": "system", "content": "Help."}] if has_system else []
        tools = sample_tools("look_up") if has_tools else None

        def render(messages: list[Message], open_answer: bool) -> str:
            return self.render(system + messages, tools, open_answer)

        return Style.probed(render, self._added, self._ends)

    @functools.cached_property
    def _forgeries(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """An answer may mark its thought, and use what its template speaks of but marks no turn with."""
        ends = {*self._ends, *self.turn_ends}
        structure = {token for token in self._added if token in self.styles[0].sample} | ends
        special = structure | {token for token, is_special in self._added.items() if is_special}
        asked_for = {token for token in special - structure if token in self.template}
        thought_tags = {token for token in special - ends if THOUGHT.search(token)}
        return any_of(special), any_of(special - asked_for - thought_tags)


def _length(chat: Chat) -> int:
    values = [chat.tools or "", *(value for message in chat.messages for value in message.values())]
    return sum(len(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)) for v in values)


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
