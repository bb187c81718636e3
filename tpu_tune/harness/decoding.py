"""Turns a task's `generation_kwargs` into our sampling settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
from lm_eval.models.utils import normalize_gen_kwargs

from tpu_tune.config.parsing import parse
from tpu_tune.config.sampling import SamplingSettings
from tpu_tune.config.values import StopStrings
from tpu_tune.errors import UserError

_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_KNOWN = ("until", "max_gen_toks", "do_sample", *_FOR_SAMPLING, "repetition_penalty")


def sampling_of(task: str, generation_kwargs: Mapping[str, Any], max_length: int) -> SamplingSettings:
    """`max_length` is the most tokens of a prompt and its answer."""
    try:
        sampling = _sampling(normalize_gen_kwargs(dict(generation_kwargs), DEFAULT_MAX_GEN_TOKS))
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot follow the generation_kwargs of the task '{task}'. {error}") from None
    if sampling.max_new_tokens >= max_length:
        raise UserError(
            f"The task '{task}' asks for answers of up to {sampling.max_new_tokens:,} tokens, which leaves "
            f"no room for a prompt in {max_length:,}. Lower its max_gen_toks, or raise any --seq-len."
        )
    return sampling


def _sampling(kwargs: dict[str, Any]) -> SamplingSettings:
    if kwargs.pop("num_beams", 1) != 1:
        raise ValueError("There is no beam search. Remove num_beams from a copy of the task.")
    if unknown := [name for name in kwargs if name not in _KNOWN]:
        raise ValueError(f"Remove {', '.join(unknown)}. These are known: {', '.join(_KNOWN)}.")
    values = {
        "max_new_tokens": kwargs["max_gen_toks"],
        "repetition_penalty": kwargs.get("repetition_penalty"),
    }
    if kwargs["do_sample"]:  # Otherwise these change nothing, since the likeliest token passes every filter.
        if not kwargs.get("temperature"):
            raise ValueError("do_sample needs a temperature above 0.")
        values |= {name: kwargs.get(name) for name in _FOR_SAMPLING}
        if values["top_k"] in (0, -1):  # How transformers and vLLM turn it off.
            del values["top_k"]
    stops = [stop for stop in kwargs["until"] if stop not in (None, "")]
    if not all(isinstance(stop, str) for stop in stops):
        raise ValueError("until must be a list of texts. Put each in quotes.")
    return dataclasses.replace(parse(SamplingSettings, values), stop=StopStrings(stops) or None)
