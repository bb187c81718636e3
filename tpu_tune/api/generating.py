"""`generate`."""

import dataclasses
from typing import Any

from tpu_tune.api.inference import arrange
from tpu_tune.data import prompts
from tpu_tune.display import say
from tpu_tune.model.decoder import Decoder
from tpu_tune.parsing import parse
from tpu_tune.settings import GenerateSettings, SamplingSettings
from tpu_tune.sharding import hosts
from tpu_tune.train.stored import open_chosen


def generate(**settings: Any) -> list[dict[str, str]]:
    """Each `prompt`, its `completion` and, with a response column, what is `expected`."""
    given = parse(GenerateSettings, settings)
    stored = open_chosen(given).with_chats(given)
    template = given.prompt_template or stored.prompting.prompt_template
    usual = stored.run_settings.prompt_column if stored.run_settings else None
    asked, answers = (
        prompts.from_file(given.prompts, given.prompt_column, template, usual, given.response_column)
        if given.prompts
        else ([given.prompt], [])
    )
    texts = [prompts.from_value(prompt, template) for prompt in asked]
    stored = dataclasses.replace(
        stored, prompting=dataclasses.replace(stored.prompting, prompt_template=None)
    )
    sampling = {name: getattr(given, name) for name in SamplingSettings.__dataclass_fields__}
    how, layout = arrange(given, stored, rows=None)
    stored.tokenizer().encode("a")  # A missing or damaged one is reported before the weights are fetched.
    with hosts.together():
        params = stored.load(stored.spec, layout.arrays)
    completions = Decoder(stored.spec, how, params, stored.tokenizer).generate(texts, **sampling)
    results = [{"prompt": text, "completion": new} for text, new in zip(texts, completions, strict=True)]
    if answers:
        results = [result | {"expected": answer} for result, answer in zip(results, answers, strict=True)]
        right = sum(result["completion"].strip() == result["expected"].strip() for result in results)
        say(f"Exact matches: {right:,} of {len(results):,} ({right / len(results):.1%}).")
    return results
