"""`generate` and scores on a Keras model: prompts in any form, and KerasHub's `max_length` and samplers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tpu_tune.api.keras.backbone import Backbone
from tpu_tune.config.parsing import parse
from tpu_tune.config.sampling import RequestSettings, SamplingSettings
from tpu_tune.data.chat.prompts import Prompt, PromptColumns, from_python, from_table, is_chat
from tpu_tune.data.sources import python_objects
from tpu_tune.errors import UserError, brief
from tpu_tune.generation.completions import Generation, require_one_stream
from tpu_tune.generation.engine import Score
from tpu_tune.generation.likelihoods import Likelihoods, probabilities
from tpu_tune.generation.prompt_context import checked_tools, with_context

_SAMPLERS = {
    "greedy": {},
    "random": {"temperature": 1.0},
    "top_k": {"temperature": 1.0, "top_k": 5},
    "top_p": {"temperature": 1.0, "top_p": 0.1},
}
"""KerasHub's, by their names, with its defaults."""
_SAMPLER_CLASSES = {
    "GreedySampler": "greedy",
    "RandomSampler": "random",
    "TopKSampler": "top_k",
    "TopPSampler": "top_p",
}
_CONTEXT = ("prompt_column", "system", "tools")
"""The keywords that say how prompts are read."""


def sampler_settings(sampler: Any) -> dict[str, Any]:
    """The sampling settings that a KerasHub sampler, or its name, stands for."""
    name = sampler if isinstance(sampler, str) else _SAMPLER_CLASSES.get(type(sampler).__name__)
    if name not in _SAMPLERS:
        raise UserError(
            f"The sampler {brief(sampler)} is not available. Use 'greedy', 'random', 'top_k' or 'top_p', or "
            "give generate a temperature."
        )
    if isinstance(sampler, str) or name == "greedy":
        return dict(_SAMPLERS[name])
    return {
        "temperature": sampler.temperature,
        "top_k": getattr(sampler, "k", None),
        "top_p": getattr(sampler, "p", 1.0),
        "seed": sampler.seed or 0,
    }


def generate(
    backbone: Backbone,
    prompts: Any,
    max_length: int | None,
    stop_token_ids: Sequence[int] | str | None,
    strip_prompt: bool | None,
    details: bool,
    stream: bool,
    settings: Mapping[str, Any],
) -> Any:
    stored, params = backbone.stored, backbone.params()
    if max_length is not None:
        _check_max_length(max_length, settings)
        is_chat_like = stored.prompting.chat or settings.get("system") or settings.get("tools")
        if settings.get("chat") is None and not is_chat_like and _are_texts(prompts):
            settings = {**settings, "chat": False}  # KerasHub completes a text as it stands.
    sampling = parse(SamplingSettings, _without_context(settings))
    asked, is_single = _read(backbone, prompts, settings)
    if stream:
        require_one_stream(len(asked), sampling)
    if stream and details:
        raise UserError("A stream is text alone. Drop stream=True or details=True.")
    generation = Generation(
        backbone.model_config,
        backbone.execution,
        stored.tokenizer(),
        asked,
        sampling,
        max_length,
        _stop_ids(stop_token_ids, backbone.model_config.vocab),
        with_prompts=max_length is not None if strip_prompt is None else not strip_prompt,
    )
    if stream:
        return _streamed(generation, generation.stream(generation.fit(params), params))
    results: list[Any] = generation.run(generation.fit(params), params) if asked else []
    generation.tell_of_cuts(at_any_limit=False)
    if not details:
        results = [completion.text for completion in results]
    if sampling.n > 1:
        results = [results[first : first + sampling.n] for first in range(0, len(results), sampling.n)]
    return results[0] if is_single else results


def _streamed(generation: Generation, pieces: Iterator[str]) -> Iterator[str]:
    yield from pieces
    generation.tell_of_cuts(at_any_limit=False)


def log_likelihood(backbone: Backbone, prompts: Any, continuations: Any, settings: Mapping[str, Any]) -> Any:
    asked, is_single = _read(backbone, prompts, settings)
    texts = _listed(continuations, "continuations", allows_text=True)
    if isinstance(continuations, str):
        texts *= len(asked)
    elif is_single:
        asked, is_single = asked * len(texts), False
    _require_one_each(asked, texts, "continuations")
    totals = [sum(own.logprobs) for (own,) in _scores(backbone, asked, [[text] for text in texts], settings)]
    return totals[0] if is_single else totals


def choice_probabilities(backbone: Backbone, prompts: Any, choices: Any, settings: Mapping[str, Any]) -> Any:
    asked, is_single = _read(backbone, prompts, settings)
    given = _listed(choices, "choices")
    if all(isinstance(choice, str) for choice in given):
        lists = [given] * len(asked)
    else:
        lists = [_listed(own, "choices") for own in given]
    _require_one_each(asked, lists, "lists of choices")
    results = list(map(probabilities, lists, _scores(backbone, asked, lists, settings)))
    return results[0] if is_single else results


def _scores(
    backbone: Backbone, asked: list[Prompt], texts: list[list[str]], settings: Mapping[str, Any]
) -> list[list[Score]]:
    given = parse(RequestSettings, _without_context(settings))
    likelihoods = Likelihoods(backbone.model_config, backbone.stored.tokenizer(), asked, texts, given.chat)
    return likelihoods.run(backbone.execution, backbone.params(), given.batch_size)


def _listed(values: Any, name: str, allows_text: bool = False) -> list[Any]:
    if isinstance(values, str) and allows_text:
        return [values]
    if isinstance(values, str | Mapping) or not hasattr(values, "__iter__"):
        raise UserError(f"{name} must be a list of texts, and not {brief(values)}.")
    return list(values)


def _require_one_each(asked: list[Prompt], given: list[Any], name: str) -> None:
    if len(given) != len(asked):
        raise UserError(f"There are {len(asked):,} prompt(s) and {len(given):,} {name}. Give one for each.")


def _without_context(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _CONTEXT}


def _read(backbone: Backbone, prompts: Any, settings: Mapping[str, Any]) -> tuple[list[Prompt], bool]:
    """The prompts, and whether that was one prompt and not a list."""
    column, system, tools = map(settings.get, _CONTEXT)
    stored, is_single = backbone.stored, False
    template = stored.prompting.prompt_template
    if python_objects.is_table(prompts):
        trained_on = stored.run_settings.prompt_column if stored.run_settings else None
        asked = from_table(python_objects.rows_of(prompts), PromptColumns(column, template, trained_on))
    elif column:
        raise UserError("prompt_column is for a DataFrame or a data set, and these prompts have no columns.")
    elif isinstance(prompts, Mapping) and "token_ids" in prompts:
        raise UserError("generate takes texts. preprocessor.generate_postprocess makes them from token ids.")
    elif isinstance(prompts, str | Mapping) or is_chat(prompts, template):
        asked, is_single = [from_python(prompts, "The prompt", template)], True
    else:
        asked = [from_python(value, f"prompts[{n}]", template) for n, value in enumerate(prompts)]
    return with_context(asked, system, None if tools is None else checked_tools(tools), template), is_single


def _are_texts(prompts: Any) -> bool:
    if isinstance(prompts, list | tuple):
        return all(isinstance(prompt, str) for prompt in prompts)
    return not isinstance(prompts, Mapping)


def _check_max_length(max_length: Any, settings: Mapping[str, Any]) -> None:
    if "max_new_tokens" in settings:
        raise UserError("Give max_length, which counts the prompt too, or max_new_tokens, but not both.")
    if not hasattr(max_length, "__index__") or max_length < 2:
        raise UserError(f"max_length must be a whole number of 2 or more, and not {brief(max_length)}.")


def _stop_ids(given: Sequence[int] | str | None, vocab: int) -> list[int] | None:
    """None stands for the model's own."""
    if isinstance(given, str) and given == "auto":
        return None
    ids = [] if given is None else given
    if not isinstance(ids, list | tuple) or not all(hasattr(one, "__index__") for one in ids):
        raise UserError(f"stop_token_ids must be 'auto', None or a list of ids, and not {brief(given)}.")
    if any(one >= vocab for one in ids):
        raise UserError(f"stop_token_ids has {max(ids)}, and the model's ids are below {vocab}. Use its own.")
    return [int(one) for one in ids if one >= 0]
