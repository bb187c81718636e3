"""Renders chats with a template, and escapes the special tokens that their messages spell."""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_tune.data.chat import channels
from tpu_tune.data.chat.message_forms import MessageForms
from tpu_tune.data.chat.messages import Chat, Message
from tpu_tune.data.chat.sandbox import TemplateLimitError, TemplateSandbox
from tpu_tune.data.chat.template_style import ESCAPE, REASONING_TAG, TemplateStyle, any_of, sample_tools
from tpu_tune.errors import UserError

CHAT_LIMIT = 6_000_000
"""The most characters in a chat: enough for a million tokens. Tokenizing takes 200 bytes for each."""


class ChatRenderer:
    """One chat template.

    `variables` are passed to it, such as `bos_token`. `added_tokens` maps each of the tokenizer's added
    tokens to whether it is special.
    """

    def __init__(
        self,
        template: str,
        variables: Mapping[str, Any],
        added_tokens: Mapping[str, bool],
        end_tokens: Sequence[str],
    ) -> None:
        self.template, self._variables = template, variables
        self.channels = channels.format_of(template)
        self._end_tokens = [token for token in end_tokens if self.may_stop_at(token)] or end_tokens
        self._added_tokens = {token: special for token, special in added_tokens.items() if token.strip()}
        self._added_tokens |= dict.fromkeys(end_tokens, True)
        self._style = functools.cache(self._find_style)
        self._forms = MessageForms(self._render_answer)

    def render(
        self, messages: Sequence[Message], tools: Any = None, add_generation_prompt: bool = False
    ) -> str:
        adapted = [self._forms.adapted(message) for message in messages]
        return self._render(adapted, tools or self._no_tools, add_generation_prompt)

    def style(self, chat: Chat) -> TemplateStyle:
        """How the template writes answers in chats that begin like this one."""
        return self._style(chat.messages[0]["role"] == "system", bool(chat.tools))

    @functools.cached_property
    def styles(self) -> list[TemplateStyle]:
        """The style with and without a system message and tools, simplest first, where the template allows
        it.
        """
        styles, refusals = [], []
        for has_tools, has_system in itertools.product((False, True), repeat=2):
            try:
                styles.append(self._style(has_system, has_tools))
            except TemplateLimitError:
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
        """The tokens with which the template ends an answer, or a tool call."""
        ends = [style.turn_end for style in self.styles if style.turn_end]
        return list(dict.fromkeys([*ends, *self._call_ends]))

    def may_stop_at(self, token: str | None) -> bool:
        """False for the token that closes a channel, even if the model's files list it as an end token."""
        return not (self.channels and token == self.channels.channel_end)

    @property
    def channel_markers(self) -> list[str]:
        """Those that the template writes, be they tokens or not."""
        markers = self.channels.markers if self.channels else ()
        return [marker for marker in markers if marker in self.template]

    def escaped(self, chat: Chat) -> Chat:
        """`chat` with an ESCAPE inside each special token that its text spells, so that it is plain text."""
        if _length(chat) > CHAT_LIMIT:
            raise UserError(f"The chat is over the limit of {CHAT_LIMIT:,} characters. Split it.")
        anywhere, in_answers = self._tokens_to_escape
        messages = [_escape(m, in_answers if m["role"] == "assistant" else anywhere) for m in chat.messages]
        return Chat(messages, chat.tools and _escape(chat.tools, anywhere), chat.untrained)

    @property
    def _call_ends(self) -> list[str]:
        end = self.channels.call_end if self.channels else None
        return [marker for marker in self.channel_markers if marker == end and marker in self._added_tokens]

    @functools.cached_property
    def _sandbox(self) -> TemplateSandbox:
        return TemplateSandbox(self.template)

    def _render(self, messages: Sequence[Message], tools: Any, add_generation_prompt: bool) -> str:
        try:
            return self._sandbox.render(
                messages, tools, add_generation_prompt=add_generation_prompt, **self._variables
            )
        except TemplateLimitError:
            raise
        except Exception as error:  # A template can do whatever raises in Python.
            raise UserError(
                f"The chat template refuses this chat: {str(error)[:500]}. Change the chat, or the "
                "--chat-template."
            ) from None

    def _render_answer(self, answer: Message) -> str | None:
        try:
            return self._render([{"role": "user", "content": "Hello"}, answer], self._no_tools, False)
        except TemplateLimitError:
            raise
        except UserError:
            return None

    @functools.cached_property
    def _no_tools(self) -> list[Any] | None:
        """The `tools` of a chat without any: None as in transformers, or [] if the template needs a list."""
        choices: list[list[Any] | None] = [None, []]
        for tools in choices:
            try:
                self._render([{"role": "user", "content": "Hello"}], tools, add_generation_prompt=True)
            except TemplateLimitError:
                raise
            except UserError:
                continue
            return tools
        return None

    def _find_style(self, has_system: bool, has_tools: bool) -> TemplateStyle:
        system = [{"role": "system", "content": "Help."}] if has_system else []
        tools = sample_tools("look_up") if has_tools else None

        def render(messages: list[Message], add_generation_prompt: bool) -> str:
            return self.render(system + messages, tools, add_generation_prompt)

        return TemplateStyle.probed(render, self._added_tokens, [*self._end_tokens, *self._call_ends])

    @functools.cached_property
    def _tokens_to_escape(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """Patterns for the tokens to escape in other messages, and in answers.

        An answer may use reasoning tags, and tokens that the template mentions but does not mark turns with.
        """
        end_tokens = {*self._end_tokens, *self.turn_ends}
        structure = {token for token in self._added_tokens if token in self.styles[0].sample} | end_tokens
        structure |= set(self.channel_markers)
        special = structure | {token for token, is_special in self._added_tokens.items() if is_special}
        in_template = {token for token in special - structure if token in self.template}
        reasoning_tags = {token for token in special - end_tokens if REASONING_TAG.search(token)}
        return any_of(special), any_of(special - in_template - reasoning_tags)


def _length(chat: Chat) -> int:
    values = [chat.tools or "", *(value for message in chat.messages for value in message.values())]
    return sum(len(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)) for v in values)


def _escape(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        if ESCAPE in value:
            raise UserError(
                "A message holds U+FDD0, which Unicode does not allow in exchanged text. Remove it."
            )
        return tokens.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], value)
    if isinstance(value, dict):
        return {_escape(key, tokens): _escape(inner, tokens) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escape(inner, tokens) for inner in value]
    return value
