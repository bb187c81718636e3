"""Mistral: Llama's form with a sliding attention window."""

from typing import Any

from tpu_tune.families import llama
from tpu_tune.families.config import Config
from tpu_tune.families.family import Family
from tpu_tune.model.config import ModelConfig


def _read_spec(config: Config) -> ModelConfig:
    fields = llama.common_fields(config, max_positions=131_072, kv_heads=8)
    return ModelConfig(**fields, window=config.optional_count("sliding_window", 4096))


def write_config(model_config: ModelConfig) -> dict[str, Any]:
    return llama.common_config(model_config) | {"sliding_window": model_config.window}


FAMILY = Family("MistralForCausalLM", _read_spec, write_config, llama.MODULES)
