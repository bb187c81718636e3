"""The commands `generate` and `score`: completions or likelihoods, for one prompt or a file of them."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from tpu_tune.api.inference_setup import inference_setup, load_together
from tpu_tune.checkpoints.opening import open_from_settings
from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.config.inference import GenerateSettings, PromptSettings, ScoreSettings
from tpu_tune.config.parsing import parse
from tpu_tune.console.display import say
from tpu_tune.data.chat.messages import Chat
from tpu_tune.data.chat.prompts import Prompt, PromptColumns, TokenIds, from_file
from tpu_tune.data.formats.prompt_template import templated_prompt
from tpu_tune.errors import UserError
from tpu_tune.generation.completions import Generation, require_one_stream
from tpu_tune.generation.likelihoods import Likelihoods, probabilities
from tpu_tune.generation.prompt_context import tools_from_file, with_context
from tpu_tune.sharding import hosts


def generate(on_text: Callable[[str], None] | None = None, /, **settings: Any) -> list[dict[str, Any]]:
    """A result for each sample, with the keys that docs/generating.md lists. `stream` goes to `on_text`."""
    given = parse(GenerateSettings, settings)
    stored, prompts = _open(given)
    if given.stream:
        require_one_stream(len(prompts), given)
    execution, layout = inference_setup(given, stored, rows=None)
    with hosts.together():
        generation = Generation(stored.model_config, execution, stored.tokenizer(), prompts, given)
    setup = generation.fit(layout.arrays)
    params = load_together(stored, layout)
    if given.stream and on_text:
        for text in generation.stream(setup, params):
            on_text(text)
        on_text("\n")
    else:
        generation.run(setup, params)
    generation.tell_of_cuts(at_any_limit=True)

    results = []
    for index, completion in enumerate(generation.completions()):
        own = {"completion": completion.text, "finish_reason": completion.finish_reason}
        sample = {"sample": index % given.n} if given.n > 1 else {}
        details = (
            {"token_ids": completion.token_ids, "logprobs": completion.logprobs} if given.details else {}
        )
        results.append(_result(prompts[index // given.n], stored, sample | own | details))
    _tell_of_matches(results, "completion")
    return results


def score(**settings: Any) -> list[dict[str, Any]]:
    """A result for each prompt: the likelihood of its continuation, or the probabilities of the choices."""
    given = parse(ScoreSettings, settings)
    stored, prompts = _open(given)
    continuations = [given.choices or [_continuation(given, prompt)] for prompt in prompts]
    execution, layout = inference_setup(given, stored, rows=None)
    with hosts.together():
        likelihoods = Likelihoods(stored.model_config, stored.tokenizer(), prompts, continuations, given.chat)
    all_scores = likelihoods.run(execution, load_together(stored, layout), given.batch_size)

    results = []
    for prompt, texts, scores in zip(prompts, continuations, all_scores, strict=True):
        own: dict[str, Any]
        if given.choices:
            chances = probabilities(texts, scores)
            own = {"choice": max(chances, key=chances.__getitem__), "probabilities": chances}
        else:
            prompt, logprobs = prompt._replace(expected=None), scores[0].logprobs
            own = {"continuation": texts[0], "log_likelihood": sum(logprobs), "tokens": len(logprobs)}
        results.append(_result(prompt, stored, own))
    _tell_of_matches(results, "choice")
    return results


def _continuation(given: ScoreSettings, prompt: Prompt) -> str:
    text = given.continuation or prompt.expected
    if text is None:
        raise UserError(
            f"{prompt.place} has no answer to score. Give --continuation TEXT, --choices A,B or, for a file, "
            "--response-column."
        )
    return text


def _open(given: PromptSettings) -> tuple[StoredModel, list[Prompt]]:
    """The model comes without a prompt template, which the prompts have been through."""
    tools = tools_from_file(given.tools) if given.tools else None
    stored = open_from_settings(given).with_chat_settings(given)
    template = given.prompt_template or stored.prompting.prompt_template
    if given.prompts:
        trained_column = stored.run_settings.prompt_column if stored.run_settings else None
        columns = PromptColumns(given.prompt_column, template, trained_column, given.response_column)
        prompts = from_file(given.prompts, columns, stored.model_config.vocab, given.encoding)
        prompts = [_with_answer_text(prompt, stored, given) for prompt in prompts]
    else:
        prompts = [Prompt(templated_prompt(given.prompt, template), "The prompt")]
    untemplated = dataclasses.replace(stored.prompting, prompt_template=None)
    return dataclasses.replace(stored, prompting=untemplated), with_context(prompts, None, tools, None)


def _with_answer_text(prompt: Prompt, stored: StoredModel, given: PromptSettings) -> Prompt:
    """A row of token ids is expected to get the text of its labelled answer."""
    asked = prompt.asked
    if not isinstance(asked, TokenIds):
        return prompt
    if given.system or given.chat_template:
        raise UserError(
            f"{prompt.place} is token ids, which take no --system or --chat-template. Drop those."
        )
    if not asked.answer:
        return prompt
    stop_ids = stored.tokenizer().stop_ids
    answer = list(itertools.takewhile(lambda token: token not in stop_ids, asked.answer))
    return prompt._replace(expected=stored.decode_answer(answer, asked.ids))


def _result(prompt: Prompt, stored: StoredModel, own: dict[str, Any]) -> dict[str, Any]:
    asked = prompt.asked
    result = {"prompt": stored.decode(asked.ids) if isinstance(asked, TokenIds) else asked, **own}
    if isinstance(asked, Chat):
        result |= {"prompt": asked.messages[-1]["content"], "messages": asked.messages}
    if prompt.expected is not None:
        result["expected"] = prompt.expected
    return result


def _tell_of_matches(results: list[dict[str, Any]], key: str) -> None:
    scored = [result for result in results if "expected" in result]
    if scored:
        right = sum(_is_exact(result[key], result["expected"]) for result in scored)
        say(f"Exact matches: {right:,} of {len(scored):,} ({right / len(scored):.1%}).")


def _is_exact(completion: str, expected: str) -> bool:
    """Reasoning counts only if the expected answer has some in its text."""
    if "</think>" not in expected:
        completion = completion.rpartition("</think>")[2]
    return completion.strip() == expected.strip()
