"""Model families. Each is its config in both directions and a table of weight names, not another model."""

from collections.abc import Sequence
from typing import Any

from tpu_tune.errors import UserError
from tpu_tune.families import (
    gemma,
    gemma2,
    gemma3,
    gpt_bigcode,
    granite,
    granite_moe,
    llama,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_moe,
)
from tpu_tune.families.config import Config
from tpu_tune.families.family import Family
from tpu_tune.model.config import ModelConfig, differences

# A model that several can hold is written as the first of them.
FAMILIES = {
    "gemma": gemma.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "gemma2": gemma2.FAMILY,
    "gemma3_text": gemma3.TEXT,
    "gemma3": gemma3.MULTIMODAL,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "granite": granite.FAMILY,
    "gpt_bigcode": gpt_bigcode.FAMILY,
    "mixtral": mixtral.FAMILY,
    "granitemoe": granite_moe.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
}


def recognize(config: dict[str, Any], model: str) -> tuple[Family, ModelConfig, list[str]]:
    """The family and spec of a Hugging Face `config.json`, and the dropout that it asks for."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UserError(
            f"{model} has the model type {kind!r}. tpu-tune knows: {', '.join(sorted(FAMILIES))}."
        )
    family, reader = FAMILIES[kind], Config(config, f"config.json of {model}")
    names = reader.get("architectures") or []
    if not isinstance(names, list) or not all(
        n == family.architecture or str(n).endswith("ForCausalLM") for n in names
    ):
        reader.refuse("architectures", "tpu-tune tunes causal language models only")
    model_config = family.read_spec(reader)
    reader.refuse_unread()
    return family, model_config, reader.dropouts()


def describe(
    model_config: ModelConfig, kinds: Sequence[str] = tuple(FAMILIES)
) -> tuple[Family, dict[str, Any]]:
    """The first of the model types `kinds` that can hold `spec`, and its `config.json`."""
    lost = {}
    for kind in kinds:
        family = FAMILIES[kind]
        config = {
            "architectures": [family.architecture],
            "model_type": kind,
            **family.write_config(model_config),
        }
        try:
            lost[kind] = differences(model_config, recognize(config, kind)[1])
        except UserError:
            continue
        if not lost[kind]:
            return family, config
    nearest = min(lost, key=lambda kind: len(lost[kind]), default=None)
    reason = f" The nearest, {nearest}, differs in: {', '.join(lost[nearest])}." if nearest else ""
    raise UserError(f"No model type of transformers can hold this model.{reason}")
