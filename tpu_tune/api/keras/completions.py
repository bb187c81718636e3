"""`generate` on a Keras model: its prompts in any form, and KerasHub's `max_length` and samplers."""

from collections.abc import Mapping, Sequence
from typing import Any

from tpu_tune.api.keras.backbone import Backbone
from tpu_tune.config.parsing import parse
from tpu_tune.config.settings import SamplingSettings
from tpu_tune.data.chat.prompts import Prompt, PromptColumns, from_python, from_table, is_chat
from tpu_tune.data.sources import python_objects
from tpu_tune.errors import UserError, brief
from tpu_tune.generation.engine import Generation

_SAMPLERS = {
    "greedy": {},
    "random": {"temperature": 1.0},
    "top_p": {"temperature": 1.0, "top_p": 0.1},
}
"""KerasHub's, by their names, with its defaults."""
_SAMPLER_CLASSES = {"GreedySampler": "greedy", "RandomSampler": "random", "TopPSampler": "top_p"}


def sampler_settings(sampler: Any) -> dict[str, Any]:
    """The sampling settings that a KerasHub sampler, or its name, stands for."""
    name = sampler if isinstance(sampler, str) else _SAMPLER_CLASSES.get(type(sampler).__name__)
    if name not in _SAMPLERS or getattr(sampler, "k", None):
        raise UserError(
            f"The sampler {brief(sampler)} is not available. Use 'greedy', 'random' or 'top_p' without k, or "
            "give generate a temperature and top_p."
        )
    if isinstance(sampler, str) or name == "greedy":
        return dict(_SAMPLERS[name])
    return {
        "temperature": sampler.temperature,
        "top_p": getattr(sampler, "p", 1.0),
        "seed": sampler.seed or 0,
    }


def generate(
    backbone: Backbone,
    prompts: Any,
    max_length: int | None,
    stop_token_ids: Sequence[int] | str | None,
    strip_prompt: bool | None,
    prompt_column: str | None,
    settings: Mapping[str, Any],
) -> Any:
    stored, params = backbone.stored, backbone.params()
    if max_length is not None:
        _check_max_length(max_length, settings)
        if settings.get("chat") is None and not stored.prompting.chat and _are_texts(prompts):
            settings = {**settings, "chat": False}  # KerasHub completes a text as it stands.
    sampling, tokenizer = parse(SamplingSettings, settings), stored.tokenizer()
    asked, is_single = _read(backbone, prompts, prompt_column)
    generation = Generation(
        backbone.model_config, backbone.execution, params, tokenizer, asked, sampling, max_length
    )
    has_prompt = max_length is not None if strip_prompt is None else not strip_prompt
    texts = generation.run(params, _stop_ids(stop_token_ids), with_prompts=has_prompt)
    return texts[0] if is_single else texts


def _read(backbone: Backbone, prompts: Any, column: str | None) -> tuple[list[Prompt], bool]:
    """The prompts, and whether that was one prompt and not a list."""
    stored = backbone.stored
    template = stored.prompting.prompt_template
    if python_objects.is_table(prompts):
        trained_on = stored.run_settings.prompt_column if stored.run_settings else None
        rows = python_objects.rows_of(prompts)
        return from_table(rows, PromptColumns(column, template, trained_on)), False
    if column:
        raise UserError("prompt_column is for a DataFrame or a data set, and these prompts have no columns.")
    if isinstance(prompts, Mapping) and "token_ids" in prompts:
        raise UserError("generate takes texts. preprocessor.generate_postprocess makes them from token ids.")
    if isinstance(prompts, str | Mapping) or is_chat(prompts, template):
        return [from_python(prompts, "The prompt", template)], True
    return [from_python(value, f"prompts[{n}]", template) for n, value in enumerate(prompts)], False


def _are_texts(prompts: Any) -> bool:
    if isinstance(prompts, list | tuple):
        return all(isinstance(prompt, str) for prompt in prompts)
    return not isinstance(prompts, Mapping)


def _check_max_length(max_length: Any, settings: Mapping[str, Any]) -> None:
    if "max_new_tokens" in settings:
        raise UserError("Give max_length, which counts the prompt too, or max_new_tokens, but not both.")
    if not hasattr(max_length, "__index__") or max_length < 2:
        raise UserError(f"max_length must be a whole number of 2 or more, and not {brief(max_length)}.")


def _stop_ids(given: Sequence[int] | str | None) -> list[int] | None:
    """None stands for the model's own."""
    if isinstance(given, str) and given == "auto":
        return None
    ids = [] if given is None else given
    if not isinstance(ids, list | tuple) or not all(hasattr(one, "__index__") for one in ids):
        raise UserError(f"stop_token_ids must be 'auto', None or a list of ids, and not {brief(given)}.")
    return list(ids)
