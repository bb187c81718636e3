"""Qwen2 and Qwen2.5: Llama's form with biases on the query, key and value, and windows in later blocks."""

from typing import Any

from tpu_tune.families import llama
from tpu_tune.families.config import Config, layer_types
from tpu_tune.families.family import Family
from tpu_tune.model.config import ModelConfig


def window_fields(config: Config) -> dict[str, Any]:
    window = config.optional_count("sliding_window", 4096)
    first = config.get("max_window_layers", 28)
    if type(first) is not int:
        config.refuse("max_window_layers", "it must be a whole number")
    return {
        "window": window if config.switch("use_sliding_window", False) else None,
        "local": config.local_blocks(block >= first for block in range(config.count("num_hidden_layers"))),
    }


def _read_spec(config: Config) -> ModelConfig:
    fields = llama.common_fields(config, max_positions=32_768, kv_heads=32)
    return ModelConfig(**fields, **window_fields(config), attention_bias=True)


def write_config(model_config: ModelConfig) -> dict[str, Any]:
    return llama.common_config(model_config) | {
        "use_sliding_window": bool(model_config.window),
        "sliding_window": model_config.window,
        "max_window_layers": model_config.local_blocks.count(False),
        "layer_types": layer_types(model_config.local_blocks),
    }


FAMILY = Family("Qwen2ForCausalLM", _read_spec, write_config, llama.MODULES)
