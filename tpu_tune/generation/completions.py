"""From prompts to their completions as text, all at once or as a stream."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tpu_tune.config.sampling import USUAL_NEW_TOKENS, SamplingSettings
from tpu_tune.console.display import say, warn
from tpu_tune.data.chat.prompts import Prompt
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.errors import UserError
from tpu_tune.generation import engine, sizing
from tpu_tune.generation.answer_text import AnswerText
from tpu_tune.generation.cache import Setup
from tpu_tune.generation.decoding import Sample
from tpu_tune.generation.prompt_ids import PromptEncoder
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.execution import Execution
from tpu_tune.model.weight import Params


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """With the stop token, or all of the stop string, if one ended it."""
    logprobs: list[float]
    """For each of those tokens, the model's own: before any penalty, temperature or filter."""
    finish_reason: Literal["stop", "length"]


class Generation:
    """Making one checks the prompts, and `fit` the memory. Neither needs a weight."""

    def __init__(
        self,
        config: ModelConfig,
        execution: Execution,
        tokenizer: Tokenizer,
        prompts: Sequence[Prompt],
        sampling: SamplingSettings,
        max_length: int | None = None,
        stop_ids: Sequence[int] | None = None,
        with_prompts: bool = False,
    ) -> None:
        """`max_length` limits a prompt and its completion together, in place of `max_new_tokens`.

        By default, completions stop at the model's own end tokens, and come without their prompts.
        """
        self._config, self._execution, self._tokenizer, self._prompts = config, execution, tokenizer, prompts
        self._sampling, self._max_length, self._with_prompts = sampling, max_length, with_prompts
        check_new_tokens(config, sampling.max_new_tokens)
        encoder = PromptEncoder(tokenizer, config.max_positions, prompts, sampling.chat)
        ids = [encoder.ids(prompt) for prompt in prompts]
        limits = [self._limit(prompt, len(own)) for prompt, own in zip(prompts, ids, strict=True)]
        self._samples = engine.new_samples(config, ids, limits, sampling.n)
        self._stop_ids = tokenizer.stop_ids if stop_ids is None else stop_ids
        self._limits, stops = limits, sampling.stop or ()
        if with_prompts or sampling.chat is False:
            self._texts = AnswerText(tokenizer.decode, tokenizer.decode, stops)
        else:
            self._texts = AnswerText(tokenizer.decode_answer, tokenizer.decode_unfinished_answer, stops)

    def fit(self, weights: Mapping[str, Any]) -> Setup:
        """Sizes the cache beside `weights`, which need only shapes and shardings. All hosts must call it."""
        free = sizing.free_bytes(self._execution.mesh, weights)
        size = engine.size_for(self._config, self._execution, free, self._samples, self._sampling.batch_size)
        return Setup(self._config, self._execution, size)

    def run(self, setup: Setup, params: Params) -> list[Completion]:
        """`sampling.n` for each prompt, in their order."""
        engine.complete(setup, params, self._samples, self._sampling, self._stop_ids, self._texts)
        return self.completions()

    def stream(self, setup: Setup, params: Params) -> Iterator[str]:
        """The pieces of the one completion's text, each as soon as it is certain."""
        (sample,), shown = self._samples, ""
        for _ in engine.step_through(setup, params, [sample], self._sampling, self._stop_ids, self._texts, 1):
            text = self._prompt_text(sample) + self._texts.settled(sample)
            if len(text) > len(shown):
                yield text[len(shown) :]
                shown = text

    def completions(self) -> list[Completion]:
        return [
            Completion(self._prompt_text(s) + s.text, s.token_ids, s.logprobs, s.finish_reason)
            for s in self._samples
            if s.finish_reason and s.text is not None
        ]

    def tell_of_cuts(self, at_any_limit: bool) -> None:
        """Without `at_any_limit`, a limit that the caller has set needs no telling."""
        positions, limit = self._config.max_positions, self._sampling.max_new_tokens
        cut = [sample for sample in self._samples if sample.finish_reason == "length"]
        at_the_end = [s for s in cut if len(s.token_ids) < self._limits[s.indices[0]]]
        if at_the_end:
            place = self._prompts[at_the_end[0].indices[0]].place
            first = f" The first is for {place}." if len(self._prompts) > 1 else ""
            warn(f"{len(at_the_end):,} answer(s) were cut off at the model's {positions:,} positions.{first}")
        at_the_limit = len(cut) - len(at_the_end)
        if at_the_limit and (at_any_limit or (limit == USUAL_NEW_TOKENS and not self._max_length)):
            say(
                f"{at_the_limit:,} of {len(self._samples):,} answer(s) were cut off at {limit:,} tokens. "
                "--max-new-tokens allows more."
            )

    def _limit(self, prompt: Prompt, length: int) -> int:
        if not self._max_length:
            return self._sampling.max_new_tokens
        if length >= self._max_length:
            raise UserError(
                f"{prompt.place} has {length:,} tokens, and max_length={self._max_length} counts them too. "
                "Raise it, or give max_new_tokens instead."
            )
        return self._max_length - length

    def _prompt_text(self, sample: Sample) -> str:
        if not self._with_prompts:
            return ""
        ids, start = sample.prompt.tolist(), self._tokenizer.start
        return self._tokenizer.decode(ids[len(start) :] if ids[:1] == start else ids)


def check_new_tokens(config: ModelConfig, limit: int) -> None:
    if limit > max(config.max_positions, USUAL_NEW_TOKENS):
        raise UserError(
            f"--max-new-tokens {limit} is more than the model's {config.max_positions:,} positions, which "
            "have to hold the prompt too. Lower it."
        )


def require_one_stream(prompts: int, sampling: SamplingSettings) -> None:
    if prompts * sampling.n != 1:
        raise UserError("--stream shows one answer as it is written. Give one prompt, and leave --n at 1.")
