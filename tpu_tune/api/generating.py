"""`generate`: completions of one prompt, or of a file of them."""

import dataclasses
from typing import Any

from tpu_tune.api.inference_setup import inference_setup
from tpu_tune.checkpoints.loading import load_weights
from tpu_tune.checkpoints.opening import open_from_settings
from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.config.commands import GenerateSettings
from tpu_tune.config.parsing import parse
from tpu_tune.config.settings import SamplingSettings
from tpu_tune.console.display import say
from tpu_tune.data.chat.messages import Chat
from tpu_tune.data.chat.prompts import Prompt, PromptColumns, from_file
from tpu_tune.data.formats.prompt_template import templated_prompt
from tpu_tune.generation.engine import Generation
from tpu_tune.sharding import hosts


def generate(**settings: Any) -> list[dict[str, Any]]:
    """Each `prompt` and its `completion`, with a chat's `messages` and any answer that is `expected`."""
    given = parse(GenerateSettings, settings)
    sampling = SamplingSettings(
        **{f.name: getattr(given, f.name) for f in dataclasses.fields(SamplingSettings)}
    )
    stored = open_from_settings(given).with_chat_settings(given)
    prompts = _prompts(given, stored)
    # The prompts have been through the prompt template already.
    untemplated = dataclasses.replace(stored.prompting, prompt_template=None)
    stored = dataclasses.replace(stored, prompting=untemplated)
    execution, layout = inference_setup(given, stored, rows=None)
    with hosts.together():
        generation = Generation(
            stored.model_config, execution, layout.arrays, stored.tokenizer(), prompts, sampling
        )
        params = load_weights(stored, stored.model_config, layout.arrays)
    results = [_result(*pair) for pair in zip(prompts, generation.run(params), strict=True)]
    scored = [result for result in results if "expected" in result]
    if scored:
        right = sum(_is_exact(result["completion"], result["expected"]) for result in scored)
        say(f"Exact matches: {right:,} of {len(scored):,} ({right / len(scored):.1%}).")
    return results


def _is_exact(completion: str, expected: str) -> bool:
    """Reasoning counts only if the expected answer has some in its text."""
    if "</think>" not in expected:
        completion = completion.rpartition("</think>")[2]
    return completion.strip() == expected.strip()


def _prompts(given: GenerateSettings, stored: StoredModel) -> list[Prompt]:
    template = given.prompt_template or stored.prompting.prompt_template
    if not given.prompts:
        return [Prompt(templated_prompt(given.prompt, template), "The prompt")]
    trained_column = stored.run_settings.prompt_column if stored.run_settings else None
    columns = PromptColumns(given.prompt_column, template, trained_column, given.response_column)
    return from_file(given.prompts, columns, given.encoding)


def _result(prompt: Prompt, completion: str) -> dict[str, Any]:
    result = {"prompt": prompt.asked, "completion": completion}
    if isinstance(prompt.asked, Chat):
        result |= {"prompt": prompt.asked.messages[-1]["content"], "messages": prompt.asked.messages}
    if prompt.expected is not None:
        result["expected"] = prompt.expected
    return result
