"""Scores texts after prompts: the log-likelihood of a continuation, and probabilities over choices."""

from collections.abc import Sequence

import numpy as np

from tpu_tune.data.chat.prompts import Prompt
from tpu_tune.data.tokenization.tokenizer import Tokenizer
from tpu_tune.errors import UserError, brief
from tpu_tune.generation import engine
from tpu_tune.generation.engine import Score
from tpu_tune.generation.prompt_ids import PromptEncoder
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.execution import Execution
from tpu_tune.model.weight import Params


class Likelihoods:
    """Making one checks the texts, and needs no weight."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        prompts: Sequence[Prompt],
        continuations: Sequence[Sequence[str]],
        chat: bool | None,
    ) -> None:
        """Each prompt has its own list of `continuations`."""
        self._config, encoder = config, PromptEncoder(tokenizer, config.max_positions, prompts, chat)
        self._pairs = []
        for prompt, texts in zip(prompts, continuations, strict=True):
            _check(prompt, texts)
            self._pairs.append(encoder.pairs(prompt, texts))

    def run(self, execution: Execution, params: Params, batch_size: int | None) -> list[list[Score]]:
        pairs = [pair for own in self._pairs for pair in own]
        scores = iter(engine.score(self._config, execution, params, pairs, batch_size))
        return [[next(scores) for _ in own] for own in self._pairs]


def probabilities(choices: Sequence[str], scores: Sequence[Score]) -> dict[str, float]:
    """Each choice's likelihood, divided by the sum of all."""
    totals = np.array([sum(score.logprobs) for score in scores])
    return dict(zip(choices, np.exp(totals - np.logaddexp.reduce(totals)).tolist(), strict=True))


def _check(prompt: Prompt, texts: Sequence[str]) -> None:
    if not texts:
        raise UserError(f"{prompt.place} has no choices. Give a list of texts.")
    for text in texts:
        if not isinstance(text, str) or not text:
            raise UserError(f"{prompt.place} has the continuation {brief(text)}. Give some text.")
    if len(set(texts)) < len(texts):
        repeated = next(text for text in texts if texts.count(text) > 1)
        raise UserError(f"{prompt.place} has the choice {brief(repeated)} twice. Give each once.")
