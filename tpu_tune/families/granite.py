"""Granite 3 and later: Llama's form with four multipliers."""

from typing import Any

from tpu_tune.families import llama
from tpu_tune.families.config import Config
from tpu_tune.families.family import Family
from tpu_tune.model.config import ModelConfig


def common_fields(config: Config) -> dict[str, Any]:
    return {
        **llama.common_fields(config, max_positions=2048),
        **llama.attention_biases(config),
        "embedding_scale": config.number("embedding_multiplier", 1.0),
        "attention_scale": config.number("attention_multiplier", 1.0),
        "residual_scale": config.number("residual_multiplier", 1.0),
        "logit_scale": 1 / config.number("logits_scaling", 1.0),
    }


def _read_spec(config: Config) -> ModelConfig:
    return ModelConfig(**common_fields(config), ffw_bias=config.switch("mlp_bias", False))


def write_config(model_config: ModelConfig) -> dict[str, Any]:
    return llama.write_config(model_config) | {
        "embedding_multiplier": model_config.embedding_scale,
        "attention_multiplier": model_config.attention_scale or model_config.head_dim**-0.5,
        "residual_multiplier": model_config.residual_scale,
        "logits_scaling": 1 / model_config.logit_scale,
    }


FAMILY = Family("GraniteForCausalLM", _read_spec, write_config, llama.MODULES)
