"""Qwen3: Qwen2's form with normalized queries and keys in place of the biases."""

from typing import Any

from tpu_tune.families import llama, qwen2
from tpu_tune.families.config import Config
from tpu_tune.families.family import Family
from tpu_tune.model.config import ModelConfig

MODULES = llama.MODULES | {
    "decoder_block/attention/query_norm": "model.layers.{}.self_attn.q_norm",
    "decoder_block/attention/key_norm": "model.layers.{}.self_attn.k_norm",
}


def _read_spec(config: Config) -> ModelConfig:
    return ModelConfig(
        **llama.common_fields(config, max_positions=32_768, kv_heads=32, head_dim=128),
        **llama.attention_biases(config),
        **qwen2.window_fields(config),
        query_key_norm=True,
    )


def _write_config(model_config: ModelConfig) -> dict[str, Any]:
    return qwen2.write_config(model_config) | {"attention_bias": model_config.attention_bias}


FAMILY = Family("Qwen3ForCausalLM", _read_spec, _write_config, MODULES)
