"""Between the harness's texts and tokens, by the rules of its transformers back end, so that scores agree."""

from collections.abc import Sequence

from tpu_tune.console.display import warn
from tpu_tune.data.chat.messages import Chat, Message
from tpu_tune.data.chat.omissions import check_prompt
from tpu_tune.data.chat.sandbox import TemplateLimitError
from tpu_tune.data.chat.template_style import PROBE
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.errors import UserError


class HarnessTexts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._has_dropped_system = False
        start = tokenizer.start_token
        self.first_token: int = tokenizer.backend.token_to_id(start) if start else tokenizer.end
        """What comes before a text that has no context."""

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.with_start(self._tokenizer.encode(text))

    def encode_context(self, text: str) -> list[int]:
        """Never empty."""
        return self.encode(text) or [self.first_token]

    def encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The continuation is tokenized within the whole text, and takes the space that ends the context."""
        if not context:
            ids = self._tokenizer.encode(continuation)
            return [self.first_token], ids[1:] if ids[:1] == [self.first_token] else ids
        context_ids = self.encode(context.rstrip())
        return context_ids or [self.first_token], self.encode(context + continuation)[len(context_ids) :]

    def decode_for_stops(self, ids: Sequence[int], _prompt: Sequence[int]) -> str:
        """With special tokens, since a task may stop at one."""
        return self._tokenizer.backend.decode(list(ids), skip_special_tokens=False)

    def decode_answer(self, ids: Sequence[int]) -> str:
        return self._tokenizer.backend.decode(list(ids), skip_special_tokens=True)

    def render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        """Without `add_generation_prompt`, the last message is the start of an answer, and is left open."""
        try:
            return self._render(messages, add_generation_prompt)
        except TemplateLimitError:
            raise
        except UserError:
            if messages[0]["role"] != "system" or self._tokenizer.prompting.system:
                raise
        text = self._render(messages[1:], add_generation_prompt)
        if not self._has_dropped_system:
            self._has_dropped_system = True
            warn("The chat template takes no system message, so the tasks' descriptions are left out.")
        return text

    def _render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        renderer = self._tokenizer.renderer
        check_prompt(renderer, Chat(messages if add_generation_prompt else messages[:-1]))
        if add_generation_prompt:
            opening = self._tokenizer.prompting.answer_opening or ""
            return renderer.render(messages, add_generation_prompt=True) + opening
        *earlier, answer = messages
        whole = renderer.render([*earlier, {**answer, "content": f"{answer['content']}{PROBE} "}])
        text, is_printed, rest = whole.rpartition(PROBE)
        if not is_printed:
            raise UserError("The chat template leaves out the start of an answer. Use --no-chat.")
        template_trims = not rest.startswith(" ")
        return text.rstrip() if template_trims else text
