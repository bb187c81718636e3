"""A model's tokenizer and chat template, and which of a chat's tokens are trained."""

import functools
import importlib
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from tpu_tune.data import templates
from tpu_tune.data.shapes import NO_LOSS, Message
from tpu_tune.errors import UserError

_PROBE = "Probe"


def import_transformers() -> Any:
    """Slow, and not needed for data that is already token ids."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Its notice that torch is absent.
    return importlib.import_module("transformers")


class Tokenizer:
    """`chat` says whether prompts are chat messages by default; None leaves it to the model's template."""

    def __init__(
        self,
        folder: Path,
        end_ids: Sequence[int],
        vocab: int,
        chat: bool | None = None,
        template: str | None = None,
    ) -> None:
        transformers = import_transformers()
        try:
            self._inner = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # tokenizers raises bare Exceptions.
            raise UserError(f"Cannot load the tokenizer in {folder}: {error}. Restore its files.") from None
        self._inner.model_max_length = int(1e30)  # Lengths are checked against --seq-len instead.
        ends = [i for i in (self._inner.eos_token_id, *end_ids) if i is not None]
        if not ends:
            raise UserError(f"The tokenizer in {folder} has no end token. Set eos_token in its config.")
        self._ends, self._vocab = ends, vocab
        self._inner.eos_token = self._inner.convert_ids_to_tokens(ends[0])
        self.adds_start = self._inner("a").input_ids[0] == self._inner.bos_token_id
        self.has_own_template = bool(self._inner.chat_template) and not template
        self._given_template = template
        self._chat = bool(template or self.has_own_template) if chat is None else chat
        self.backend = self._inner.backend_tokenizer
        self.start_token, self.end_token = self._inner.bos_token, self._inner.eos_token

    @functools.cached_property
    def template(self) -> str:
        if self.has_own_template:
            return self._inner.get_chat_template()
        return self._given_template or "{{ bos_token }}" * self.adds_start + templates.shipped("plain")

    @property
    def stop_ids(self) -> list[int]:
        """The model's end tokens, and the one with which its template ends an answer."""
        turn_end = [self._inner.convert_tokens_to_ids(self._turn_end)] if self._turn_end else []
        return list(dict.fromkeys([*self._ends, *turn_end]))

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text with one start token, if the model uses any, and one end token. Blanks stay empty."""
        end = self._ends[0]
        return [
            [] if not text.strip() else ids if ids[-1:] == [end] else [*ids, end]
            for text, ids in zip(texts, self._started(texts), strict=True)
        ]

    def encode_prompt(self, text: str, chat: bool | None = None) -> list[int]:
        if not isinstance(text, str):
            raise UserError(f"A prompt must be text, not {type(text).__name__}.")
        if re.search("[\ud800-\udfff]", text):
            raise UserError("A prompt holds bytes that are not UTF-8. Set the terminal or the file to UTF-8.")
        if self._chat if chat is None else chat:
            return self._encode([self._render([{"role": "user", "content": text}], open_answer=True)])[0]
        if not (ids := self._started([text])[0]):
            raise UserError("A prompt is empty, and this model has no start token. Give it some text.")
        return ids

    def encode_chat(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """Ids and unshifted labels. Only the answers and their end tokens have labels."""
        if not any(message["role"] == "assistant" and message["content"].strip() for message in messages):
            return [], []
        text, answers = self._answer_spans(messages)
        ids, spans = self._with_spans(text, [])
        # A token that straddled the start of an answer could never follow the prompt at inference.
        if cuts := [start for start, _ in answers if any(a < start < b for a, b in spans)]:
            ids, spans = self._with_spans(text, cuts)
        trained = (any(start < b and a < end for start, end in answers) for a, b in spans)
        return ids, [i if is_trained else NO_LOSS for i, is_trained in zip(ids, trained, strict=True)]

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add to `after`. Alone, some tokenizers would drop their leading space."""
        before, whole = (self._inner.decode(list(part)) for part in (after, [*after, *ids]))
        return whole[len(before) :] if whole.startswith(before) else self._inner.decode(list(ids))

    def _answer_spans(self, messages: Sequence[Message]) -> tuple[str, list[tuple[int, int]]]:
        """The rendered chat, and the characters of each answer up to and including its end token."""
        text = self._render(messages)
        spans = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            if index == 0:
                raise UserError("The chat starts with an answer. Put a user message before it.")
            prompt, answered = (
                self._render(messages[:index], open_answer=True),
                self._render(messages[: index + 1]),
            )
            if not (answered.startswith(prompt) and text.startswith(answered)):
                raise UserError(
                    "The model's chat template changes earlier turns as a chat grows, so the answers "
                    "cannot be found in it. Give the rows as input_ids and labels."
                )
            end = answered.rfind(self._turn_end, len(prompt)) if self._turn_end else -1
            spans.append((len(prompt), len(answered) if end < 0 else end + len(self._turn_end or "")))
        if not self._turn_end:  # The template has no end token, and the model must still learn to stop.
            text = text[: spans[-1][1]] + self._inner.eos_token
            spans[-1] = (spans[-1][0], len(text))
        return text, spans

    @functools.cached_property
    def _turn_end(self) -> str | None:
        """The first marker token that the template writes after an answer."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}]
        tail = self._render(chat).rpartition(_PROBE)[2]
        tokens = [*self._inner.get_added_vocab(), *self._inner.convert_ids_to_tokens(self._ends)]
        markers = sorted((token for token in tokens if token and token.strip()), key=len, reverse=True)
        found = re.search("|".join(map(re.escape, markers)), tail) if markers else None
        return found[0] if found else None

    def _render(self, messages: Sequence[Message], open_answer: bool = False) -> str:
        try:  # transformers renders in Jinja's sandbox.
            return self._inner.apply_chat_template(
                list(messages), chat_template=self.template, add_generation_prompt=open_answer, tokenize=False
            )
        except jinja2.TemplateError as error:
            raise UserError(f"The model's chat template refuses this chat: {error}") from None

    def _with_spans(self, text: str, cuts: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
        ids, spans = [], []
        for start, end in itertools.pairwise([0, *cuts, len(text)]):
            piece = self._inner(text[start:end], add_special_tokens=False, return_offsets_mapping=True)
            ids += self._known(piece.input_ids)
            # Some tokenizers give a token of spaces no width.
            spans += [(start + min(a, b - 1), start + b) for a, b in piece.offset_mapping]
        return ids, spans

    def _started(self, texts: Sequence[str]) -> list[list[int]]:
        start = [self._inner.bos_token_id] if self.adds_start else []
        return [ids if ids[:1] == start else start + ids for ids in self._encode(texts)]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._known(ids) for ids in self._inner(list(texts), add_special_tokens=False).input_ids]

    def _known(self, ids: list[int]) -> list[int]:
        if ids and max(ids) >= self._vocab:
            token = self._inner.convert_ids_to_tokens(max(ids))
            raise UserError(
                f"The tokenizer has the token {token!r}, but the model lacks it. Remove it from the text."
            )
        return ids
