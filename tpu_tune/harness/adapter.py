"""Our model as the harness's `LM`: it answers the three kinds of request with the generation engine."""

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.config.commands import EvalSettings
from tpu_tune.config.sampling import SamplingSettings
from tpu_tune.config.values import StopStrings
from tpu_tune.console.display import say, warn
from tpu_tune.data.chat.messages import Message
from tpu_tune.errors import UserError, brief
from tpu_tune.generation import engine
from tpu_tune.harness.decoding import sampling_of
from tpu_tune.harness.texts import HarnessTexts
from tpu_tune.model.execution import Execution
from tpu_tune.sharding import hosts

Pair = tuple[list[int], list[int]]
"""The ids of a context, and of its continuation."""


class HarnessModel(LM):
    """To the harness it is one process. With several hosts, each runs the harness on all the requests."""

    def __init__(
        self, stored: StoredModel, execution: Execution, get_params: Callable[[], Any], settings: EvalSettings
    ) -> None:
        """`get_params` is first called once the harness has made all its prompts."""
        super().__init__()
        self._stored, self._config = stored, stored.model_config
        self._execution, self._get_params, self._settings = execution, get_params, settings
        self._texts = HarnessTexts(stored.tokenizer())
        self.max_length = settings.seq_len or self._config.max_positions
        if self.max_length > self._config.max_positions:
            raise UserError(
                f"For --tasks, --seq-len can be at most the model's {self._config.max_positions:,} positions."
            )
        self.has_started = False
        """Whether a request has reached the devices."""

    @property
    def tokenizer_name(self) -> str:
        return self._stored.source.name

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> str:
        return self._texts.render(chat_history, add_generation_prompt)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        pairs = [self._pair_of(request) for request in requests]
        # The last token is only predicted, so it needs no position.
        fitted = [(context[-(self.max_length + 1 - len(rest)) :], rest) for context, rest in pairs]
        self._report_cut(requests, [a != b for a, b in zip(pairs, fitted, strict=True)])
        return [(sum(score.logprobs), score.is_greedy) for score in self._score(fitted)]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        windows = [self._windows_of(request.args[0]) for request in requests]
        scores = iter(self._score([window for of_text in windows for window in of_text]))
        return [
            sum((sum(score.logprobs) for score in itertools.islice(scores, len(of_text))), 0.0)
            for of_text in windows
        ]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        groups: dict[SamplingSettings, list[int]] = collections.defaultdict(list)
        for index, request in enumerate(requests):
            groups[sampling_of(request.task_name, request.args[1], self.max_length)].append(index)
        answers: dict[int, str] = {}
        for sampling, indices in groups.items():
            answers.update(
                zip(indices, self._generate([requests[i] for i in indices], sampling), strict=True)
            )
        return [answers[index] for index in range(len(requests))]

    def _pair_of(self, request: Instance) -> Pair:
        context, continuation = self._texts.encode_pair(*request.args)
        asked = f"The task '{request.task_name}' asks for the likelihood of {brief(request.args[1])}"
        if not continuation:
            raise UserError(f"{asked}, which adds no token to its context. Check that example's choices.")
        if len(continuation) > self.max_length:
            raise UserError(
                f"{asked}, whose {len(continuation):,} tokens are more than the {self.max_length:,} that the "
                "model or --seq-len allows."
            )
        return context, continuation

    def _windows_of(self, text: str) -> list[Pair]:
        ids = self._texts.encode(text)
        windows = get_rolling_token_windows(ids, self._texts.first_token, self.max_length, context_len=1)
        return [make_disjoint_window(window) for window in windows]

    def _score(self, pairs: list[Pair]) -> list[engine.Score]:
        say(f"Scoring {len(pairs):,} continuations.")
        params = self._params_for(pairs)
        return engine.score(self._config, self._execution, params, pairs, self._settings.batch_size)

    def _generate(self, requests: list[Instance], sampling: SamplingSettings) -> list[str]:
        """A repeated request is one more prompt, and so has random numbers of its own."""
        whole = [self._texts.encode_context(request.args[0]) for request in requests]
        room = self.max_length - sampling.max_new_tokens
        self._report_cut(requests, [len(prompt) > room for prompt in whole])
        prompts = [prompt[-room:] for prompt in whole]
        stops = [*(sampling.stop or ()), self._stored.tokenizer().end_token]
        sampling = dataclasses.replace(
            sampling, stop=StopStrings(stops), batch_size=self._settings.batch_size
        )
        say(f"Generating {len(prompts):,} answers.")
        samples = engine.generate(
            self._config,
            self._execution,
            self._params_for([*prompts, sampling]),
            prompts,
            sampling,
            self._stop_ids(),
            decode=self._texts.decode_for_stops,
        )
        unfinished = [sample.finish_reason == "length" for sample in samples]
        if any(unfinished):
            limit = f"the task's limit of {sampling.max_new_tokens:,} tokens"
            say(f"Answers that were cut off at {limit}: {_counted(requests, unfinished)}.")
        texts = (self._texts.decode_answer(sample.answer_ids) for sample in samples)
        return [postprocess_generated_text(text, stops, think_end_token=None) for text in texts]

    def _stop_ids(self) -> list[int]:
        tokenizer = self._stored.tokenizer()
        if self._settings.tasks_are_chats:
            return tokenizer.stop_ids
        return list(dict.fromkeys([tokenizer.end, *self._stored.source.end_ids]))

    def _params_for(self, work: Sequence[object]) -> Any:
        """The weights, once all hosts are known to have the same `work`."""
        self.has_started = True
        if hosts.count() > 1:
            digest = hashlib.sha256()
            for item in work:
                digest.update(repr(item).encode())
            hosts.require_same({"their tasks' prompts": digest.hexdigest()})
        return self._get_params()

    def _report_cut(self, requests: list[Instance], is_cut: list[bool]) -> None:
        if any(is_cut):
            warn(
                f"Prompts that lose their beginning, to fit in {self.max_length:,} tokens with their "
                f"answers: {_counted(requests, is_cut)}."
            )


def _counted(requests: list[Instance], is_counted: list[bool]) -> str:
    """Such as '3 of 50 in gsm8k', for each task that has any."""
    totals = collections.Counter(request.task_name for request in requests)
    counts = collections.Counter(request.task_name for request in itertools.compress(requests, is_counted))
    return ", ".join(f"{count:,} of {totals[task]:,} in {task}" for task, count in counts.items())
