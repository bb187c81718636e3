"""A model's tokenizer and chat template. It is loaded on first use, so cached data never waits for it."""

import bisect
import functools
import hashlib
import importlib
import importlib.metadata
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tpu_tune.data.chat import answers, channels, templates
from tpu_tune.data.chat.messages import Chat
from tpu_tune.data.chat.omissions import check_prompt
from tpu_tune.data.chat.rendering import ChatRenderer
from tpu_tune.data.chat.template_style import ESCAPE
from tpu_tune.data.chat.templates import Prompting
from tpu_tune.data.formats.prompt_template import templated_prompt
from tpu_tune.data.readers.rows import listed
from tpu_tune.data.tokenization import added_tokens
from tpu_tune.errors import UserError

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
FILES = (
    *VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    *map(templates.file_of, ("default", "tool_use", "rag")),
)
_PROMPT_END_TOKENS = 32
"""Enough to hold the header of an answer, even if each byte of it is a token."""


def import_transformers() -> Any:
    """Imports it late: that is slow, and pre-tokenized data does not need it."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Its notice that torch is absent.
    return importlib.import_module("transformers")


def require_unicode(text: str, name: str) -> None:
    """Python keeps a terminal's stray bytes as lone surrogates, which no tokenizer takes."""
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"{name} holds bytes that are not UTF-8. Set the terminal or the file to UTF-8.")


class Tokenizer:
    def __init__(
        self,
        folder: Path,
        end_ids: Sequence[int],
        vocab: int,
        prompting: Prompting,
        needs_start: bool = False,
    ) -> None:
        """`end_ids` and `vocab` are from the model's config, which the tokenizer may disagree with.

        With `needs_start`, texts get the start token even if the tokenizer does not add it.
        """
        self._needs_start = needs_start
        self._folder, self._model_ends, self.vocab = folder, list(end_ids), vocab
        self.prompting = prompting
        self._splits = functools.cache(self._splits_before_a_word)

    def cache_key(self, for_chats: bool) -> list[Any]:
        """Everything that decides the tokens of text, or of chats."""
        files = {name: path.read_bytes() for name in FILES if (path := self._folder / name).is_file()}
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        versions = [importlib.metadata.version(name) for name in ("tokenizers", "transformers")]
        key = [digests, versions, self._model_ends, self.vocab]
        if self._needs_start:
            key.append("needs start")
        if self.prompting.added_tokens:
            key.append(self.prompting.added_tokens)
        if not for_chats:
            return key
        prompting = self.prompting
        texts = [*files.values(), (prompting.chat_template or "").encode()]
        prints_date = any(templates.CLOCK.encode() in text for text in texts)
        return [*key, prompting.chat_template, prompting.system, prints_date and prompting.template_date]

    @functools.cached_property
    def _inner(self) -> Any:
        try:
            inner = import_transformers().AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
            inner.backend_tokenizer.no_truncation()  # Lengths are checked against --seq-len instead.
            inner.backend_tokenizer.no_padding()
        except Exception as error:  # tokenizers raises bare Exceptions.
            raise UserError(
                f"Cannot load the tokenizer in {self._folder}: {error}. Restore its files."
            ) from None
        if inner.eos_token_id is None:
            if not self._model_ends:
                raise UserError(
                    f"The tokenizer in {self._folder} has no end token. Set eos_token in its config."
                )
            inner.eos_token = inner.convert_ids_to_tokens(self._model_ends[0])
        added_tokens.add_to(inner.backend_tokenizer, self.prompting.added_tokens or [])
        return inner

    @functools.cached_property
    def backend(self) -> Any:
        """The `tokenizers.Tokenizer`."""
        return self._inner.backend_tokenizer

    @property
    def start_token(self) -> str | None:
        return self._inner.bos_token

    @property
    def end_token(self) -> str:
        return self._inner.eos_token

    @functools.cached_property
    def adds_start(self) -> bool:
        start = self._inner.bos_token_id
        return start is not None and (self._needs_start or self.backend.encode("a").ids[0] == start)

    @functools.cached_property
    def start(self) -> list[int]:
        """The token that a text starts with, if the model uses any."""
        return [self._inner.bos_token_id] if self.adds_start else []

    @functools.cached_property
    def end(self) -> int:
        return self._inner.eos_token_id

    @property
    def pad(self) -> int:
        """The padding token, or else the end token."""
        pad = self._inner.pad_token_id
        return self.end if pad is None or pad >= self.vocab else pad

    @functools.cached_property
    def _own_named(self) -> dict[str, str]:
        """The model's chat templates by their names."""
        own = self._inner.chat_template or {}
        return own if isinstance(own, dict) else {"default": own}

    @functools.cached_property
    def _own_template(self) -> str | None:
        joined = templates.joined(self._own_named)
        if self._own_named and not joined and not self.prompting.chat_template:
            raise UserError(
                f"The model has the chat templates {listed(self._own_named)}, and none is named 'default'. "
                "Save one as a file, and give that as --chat-template."
            )
        return joined

    @functools.cached_property
    def renderer(self) -> ChatRenderer:
        """The run's chat template, without the `answer_opening` that follows its prompts."""
        own = self._own_template
        template = self.prompting.chat_template or own or templates.shipped("plain")
        lacks_start = template is not own and template in map(templates.shipped, ("plain", "bare", "chatml"))
        if lacks_start and self.adds_start:
            template = "{{ bos_token }}" + template
        added = {token.content: token.special for token in self.backend.get_added_tokens_decoder().values()}
        # A reserved token that a run has taken into use is no longer special, so messages may spell it.
        added |= {token["content"]: token["special"] for token in self.prompting.added_tokens or []}
        renderer = ChatRenderer(
            templates.with_system_and_date(template, self.prompting),
            self._inner.special_tokens_map,
            added,
            [token for i in (self.end, *self._model_ends) if (token := self.backend.id_to_token(i))],
        )
        system = Chat([{"role": "system", "content": self.prompting.system}])
        if self.prompting.system and renderer.escaped(system) != system:
            raise UserError("--system spells one of the model's special tokens. Give the message alone.")
        return renderer

    @property
    def template(self) -> str:
        """The chat template to export. It writes prompts as `encode_prompt` does."""
        return templates.with_opening(self.renderer.template, self.prompting.answer_opening)

    @property
    def named_templates(self) -> dict[str, str]:
        """`template` as the default, and the model's other templates unless the run replaced them."""
        prompting = self.prompting
        named = {}
        if not prompting.chat_template:
            for name, own in self._own_named.items():
                if not re.fullmatch(r"[\w-]+", name):
                    raise UserError(
                        f"The chat template {name!r} needs a name that a file can have. Rename it."
                    )
                named[name] = templates.with_opening(
                    templates.with_system_and_date(own, prompting), prompting.answer_opening
                )
        return named | {"default": self.template}

    @property
    def own_templates(self) -> list[str]:
        """The chat templates in the model's files."""
        return list(self._own_named.values())

    @property
    def has_own_template(self) -> bool:
        return self.template == self._own_template

    @property
    def stop_ids(self) -> list[int]:
        """The model's end tokens, and those with which its template ends an answer."""
        turn_ends = map(self.backend.token_to_id, self.renderer.turn_ends)
        ids = dict.fromkeys([self.end, *self._model_ends, *turn_ends])
        return [i for i in ids if self.renderer.may_stop_at(self.backend.id_to_token(i))]

    def with_special_tokens_as_text(self) -> "Tokenizer":
        """A copy that tokenizes a special token's spelling as plain text."""
        copy = Tokenizer(self._folder, self._model_ends, self.vocab, self.prompting, self._needs_start)
        copy.backend.encode_special_tokens = True
        return copy

    def encode_prompt(self, text: Any, chat: bool | None = None) -> list[int]:
        """The ids of a prompt. It is a user's message if `chat`, whose default follows the run and model."""
        text = templated_prompt(text, self.prompting.prompt_template)
        if not isinstance(text, str):
            raise UserError(f"A prompt must be text, not {type(text).__name__}.")
        require_unicode(text, "A prompt")
        if chat is None:
            chat = self.prompts_are_chats
        if chat:
            return self.encode_chat_prompt(Chat([{"role": "user", "content": text}]))
        ids = self.with_start(self.encode(text))
        if not ids:
            raise UserError("A prompt is empty, and this model has no start token. Give it some text.")
        return ids

    @property
    def prompts_are_chats(self) -> bool:
        prompting = self.prompting
        if prompting.chat is not None:
            return prompting.chat
        return bool(prompting.chat_template or prompting.system or self._inner.chat_template)

    def encode_chat_prompt(self, chat: Chat) -> list[int]:
        """The ids that training puts before an answer to `chat`, which ends with a user or tool turn."""
        escaped = self.renderer.escaped(chat)
        check_prompt(self.renderer, chat)
        prompt = answers.prompt(self.renderer, escaped)
        prompt.text += self.prompting.answer_opening or ""
        return self.encode_rendered(prompt)[0]

    def encode_rendered(self, rendered: answers.RenderedChat) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids, and the span of characters of each. The ids before an answer are those of its prompt alone."""
        text = rendered.text
        ids, offsets = self._encode_with_offsets(text, [])
        token_ends = [end for _, end in offsets]
        cuts = []
        for answer in rendered.answers:
            first = bisect.bisect_right(token_ends, answer.start)
            if offsets[first][0] < answer.start or self.splits_space_before(text, answer.start):
                cuts.append(answer.start)
        return self._encode_with_offsets(text, cuts) if cuts else (ids, offsets)

    def splits_space_before(self, text: str, start: int) -> bool:
        """Whether the white space before `start` tokenizes differently once a word follows it.

        GPT-2's rule makes one token of two line ends at the end of a prompt, and two before a word.
        """
        space = text[max(start - 2, 0) : start]
        return len(space) == 2 and space.isspace() and self._splits(space)

    def _splits_before_a_word(self, space: str) -> bool:
        alone = self.encode(f"a{space}")
        return self.encode(f"a{space}b")[: len(alone)] != alone

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add to `after`. Alone, some tokenizers would drop their leading space."""
        before, whole = (self._inner.decode(list(part)) for part in (after, [*after, *ids]))
        return whole[len(before) :] if whole.startswith(before) else self._inner.decode(list(ids))

    def decode_answer(self, ids: Sequence[int], after: Sequence[int]) -> str:
        """As `decode`, but an answer in channels comes as <think> reasoning, then its text."""
        return channels.without_channels(self.decode(after[-_PROMPT_END_TOKENS:]), self.decode(ids, after))

    def decode_unfinished_answer(self, ids: Sequence[int], after: Sequence[int]) -> str:
        """The part of `decode_answer` that later tokens will leave as it is."""
        return channels.settled(self.decode(after[-_PROMPT_END_TOKENS:]), self.decode(ids, after))

    def encode(self, text: str, is_continued: bool = False) -> list[int]:
        """Without a start token. `is_continued` says that `text` is not the beginning of its document."""
        prefix, count = self.continuation if is_continued else ("", 0)
        return self.checked_ids(self.backend.encode(prefix + text, add_special_tokens=False).ids[count:])

    def with_start(self, ids: list[int]) -> list[int]:
        """`ids` with exactly one start token in front, if the model uses any."""
        return ids if ids[:1] == self.start else self.start + ids

    @functools.cached_property
    def continuation(self) -> tuple[str, int]:
        """A prefix to encode before a continued text, and how many tokens to drop afterwards.

        This avoids the space that SentencePiece puts before every text.
        """
        adds_space = self.encode("a") + self.encode("\nb") != self.encode("a\nb")
        return ("\n", len(self.encode("\n"))) if adds_space else ("", 0)

    def _encode_with_offsets(self, text: str, cuts: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids, and the span of characters of each. No token spans a cut or an ESCAPE."""
        ids, offsets = [], []
        escapes = [found.start() for found in re.finditer(ESCAPE, text)]
        for start, end in itertools.pairwise(sorted({0, *cuts, *escapes, len(text)})):
            prefix, count = self.continuation if start else ("", 0)
            if text[start] == ESCAPE:
                start += 1
            piece = self.backend.encode(prefix + text[start:end], add_special_tokens=False)
            ids += piece.ids[count:]
            shift = start - len(prefix)
            # Some tokenizers give a token of spaces no width.
            offsets += [(shift + min(a, b - 1), shift + b) for a, b in piece.offsets[count:]]
        return self.checked_ids(ids), offsets

    def checked_ids(self, ids: list[int]) -> list[int]:
        """`ids`, unless one is beyond the model's vocabulary."""
        if self._has_extra_tokens and ids and max(ids) >= self.vocab:
            token = self.backend.id_to_token(max(ids))
            raise UserError(
                f"The tokenizer has the token {token!r}, but the model lacks it. Remove it from the text."
            )
        return ids

    @functools.cached_property
    def _has_extra_tokens(self) -> bool:
        return max(self.backend.get_vocab().values()) >= self.vocab
