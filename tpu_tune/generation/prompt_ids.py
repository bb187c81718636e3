"""Tokenizes prompts and their continuations as training does, within the model's positions."""

import contextlib
from collections.abc import Iterator, Sequence

from tpu_tune.data.chat import answers
from tpu_tune.data.chat.messages import Chat
from tpu_tune.data.chat.prompts import Prompt, TokenIds
from tpu_tune.data.formats.prompt_template import templated_prompt
from tpu_tune.data.tokenization.tokenizer import Tokenizer, require_unicode
from tpu_tune.errors import UserError, brief
from tpu_tune.generation.prefix_tree import common_length

_CHARACTERS_IN_A_TOKEN = 32
"""Far above any text's mean. A prompt that is too long even at this rate is refused without its tokens."""


class PromptEncoder:
    def __init__(
        self, tokenizer: Tokenizer, positions: int, prompts: Sequence[Prompt], chat: bool | None
    ) -> None:
        """`chat` is the setting. Among chats, a lone question is one too, as in training."""
        self._tokenizer, self._positions, self._is_alone = tokenizer, positions, len(prompts) == 1
        first_chat = next((prompt for prompt in prompts if isinstance(prompt.asked, Chat)), None)
        if first_chat and chat is False:
            raise UserError(
                f"{first_chat.place} has messages, a system message, a history or tools, which need the chat "
                "template. Drop --no-chat."
            )
        as_ids = next((prompt for prompt in prompts if isinstance(prompt.asked, TokenIds)), None)
        if as_ids and chat:
            raise UserError(f"{as_ids.place} is token ids, which take no chat template. Drop --chat.")
        self._as_chats = True if first_chat else chat

    def ids(self, prompt: Prompt) -> list[int]:
        asked = prompt.asked
        self._check_characters(prompt)
        with self._naming(prompt):
            if isinstance(asked, TokenIds):
                ids = list(asked.ids)
            elif isinstance(asked, Chat):
                ids = self._tokenizer.encode_chat_prompt(asked)
            else:
                ids = self._tokenizer.encode_prompt(asked, self._as_chats)
        if len(ids) >= self._positions:
            raise UserError(f"{prompt.place} has {len(ids):,} tokens, {self._no_room}")
        return ids

    def pairs(self, prompt: Prompt, continuations: Sequence[str]) -> list[tuple[list[int], list[int]]]:
        """The ids of the context and of each continuation. The context is the same for all.

        After a chat's prompt a continuation is the whole answer, with its end token. After a text it is
        tokenized together with that, and the context ends where any of the tokens start to differ.
        """
        context = self.ids(prompt)
        for text in continuations:
            self._check_characters(prompt, text)
        with self._naming(prompt):
            wholes = [self._continued(prompt, context, text) for text in continuations]
        start = min(common_length(context, whole) for whole in wholes)
        for text, whole in zip(continuations, wholes, strict=True):
            if not 0 < start < len(whole):
                raise UserError(
                    f"{prompt.place} and the continuation {brief(text)} do not have a token each. Give both "
                    "some text, and start the continuation with any space that is between them."
                )
            if len(whole) - 1 > self._positions:
                raise UserError(
                    f"{prompt.place} and its continuation have {len(whole):,} tokens, and the model has "
                    f"{self._positions:,} positions. Shorten them."
                )
        return [(whole[:start], whole[start:]) for whole in wholes]

    def _continued(self, prompt: Prompt, context: list[int], continuation: str) -> list[int]:
        tokenizer, chat = self._tokenizer, prompt.asked
        if isinstance(chat, TokenIds):
            is_own = chat.answer and continuation == prompt.expected
            return context + (
                list(chat.answer) if is_own else tokenizer.encode(continuation, is_continued=True)
            )
        if not isinstance(chat, Chat):
            text = templated_prompt(chat, tokenizer.prompting.prompt_template)
            if not (tokenizer.prompts_are_chats if self._as_chats is None else self._as_chats):
                return tokenizer.with_start(tokenizer.encode(text + continuation))
            chat = Chat([{"role": "user", "content": text}])
        messages = [*chat.messages, {"role": "assistant", "content": continuation}]
        whole = tokenizer.renderer.escaped(Chat(messages, chat.tools, frozenset(range(len(chat.messages)))))
        (example,) = answers.examples(tokenizer.renderer, whole)
        ids, offsets = tokenizer.encode_rendered(example)
        return ids[: sum(start < example.answers[-1].end for start, _ in offsets)]

    @property
    def _no_room(self) -> str:
        return f"which leave no room for an answer in the model's {self._positions:,} positions. Shorten it."

    def _check_characters(self, prompt: Prompt, continuation: str = "") -> None:
        asked = prompt.asked
        if isinstance(asked, TokenIds):
            asked = ""
        texts = (
            [message["content"] for message in asked.messages] if isinstance(asked, Chat) else [str(asked)]
        )
        texts.append(continuation)
        for text in texts:
            require_unicode(text, prompt.place)
        characters = sum(map(len, texts))
        if characters > self._positions * _CHARACTERS_IN_A_TOKEN:
            raise UserError(f"{prompt.place} has {characters:,} characters, {self._no_room}")

    @contextlib.contextmanager
    def _naming(self, prompt: Prompt) -> Iterator[None]:
        self._tokenizer.encode("a")  # A missing or damaged one is no fault of this prompt.
        try:
            yield
        except UserError as error:
            raise error if self._is_alone else UserError(f"{prompt.place}: {error}") from None
