"""A conversation with a model, which the command `chat` holds in the terminal."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from tpu_tune.api.inference_setup import inference_setup, load_together
from tpu_tune.checkpoints.opening import open_from_settings
from tpu_tune.config.inference import ConversationSettings
from tpu_tune.config.parsing import parse
from tpu_tune.config.sampling import SamplingSettings
from tpu_tune.console.display import warn
from tpu_tune.data.chat.messages import Chat, Message
from tpu_tune.data.chat.prompts import Prompt
from tpu_tune.data.formats.prompt_template import templated_prompt
from tpu_tune.errors import UserError
from tpu_tune.generation.completions import Generation, check_new_tokens
from tpu_tune.sharding import hosts

_USUAL_NEW_TOKENS = 1024


class Conversation:
    def __init__(self, **settings: Any) -> None:
        self._given = given = parse(ConversationSettings, settings)
        self._stored = stored = open_from_settings(given).with_chat_settings(given)
        check_new_tokens(stored.model_config, given.max_new_tokens or 1)
        self._tokenizer = stored.tokenizer()
        self._tokenizer.renderer.check()
        if not self._tokenizer.prompts_are_chats:
            warn("this model was not tuned on chats, so it may not answer as one who chats.")
        self._execution, layout = inference_setup(given, stored, rows=None)
        if hosts.count() > 1:
            raise UserError(
                "A chat reads one terminal, and this job has several hosts. Use tpu-tune generate."
            )
        self._params = load_together(stored, layout)
        self.messages: list[Message] = []

    def answer(self, text: str) -> Iterator[str]:
        """Streams the answer. The turn joins `messages` once that has ended, without its reasoning."""
        config = self._stored.model_config
        question = {"role": "user", "content": templated_prompt(text, self._stored.prompting.prompt_template)}
        prompt = Prompt(Chat([*self.messages, question]), "The conversation")
        generation = Generation(config, self._execution, self._tokenizer, [prompt], self._sampling())
        yield from generation.stream(generation.fit(self._params), self._params)
        yield "\n"
        generation.tell_of_cuts(at_any_limit=True)
        prompt_end = self._tokenizer.decode(self._tokenizer.encode_chat_prompt(prompt.asked)[-8:])
        answer = _without_reasoning(generation.completions()[0].text, prompt_end)
        self.messages += [question, {"role": "assistant", "content": answer}]

    def _sampling(self) -> SamplingSettings:
        """Each turn has its own seed, or every answer would be drawn with the same random numbers."""
        given, names = self._given, {field.name for field in dataclasses.fields(SamplingSettings)}
        own = {name: value for name, value in vars(given).items() if name in names}
        limit = given.max_new_tokens or min(_USUAL_NEW_TOKENS, self._stored.model_config.max_positions)
        seed = (given.seed + len(self.messages) // 2) % 2**32
        return dataclasses.replace(SamplingSettings(**own), max_new_tokens=limit, seed=seed)


def _without_reasoning(answer: str, prompt_end: str) -> str:
    """Nothing is left of an answer that was cut off in its reasoning, which the prompt may have opened."""
    if prompt_end.rstrip().endswith("<think>"):
        answer = "<think>" + answer
    return answer.rpartition("</think>")[2].partition("<think>")[0].strip()
