"""Mixtral: Mistral's form with experts, whose chosen scores are renormalized."""

from typing import Any

from tpu_tune.families import llama, mistral
from tpu_tune.families.config import Config, experts_fields
from tpu_tune.families.family import Family
from tpu_tune.model.config import ModelConfig

_MODULES = llama.MODULES | {
    "decoder_block/router": "model.layers.{}.block_sparse_moe.gate",
    "decoder_block/experts/ffw_gating": "model.layers.{}.block_sparse_moe.experts.{expert}.w1",
    "decoder_block/experts/ffw_gating_2": "model.layers.{}.block_sparse_moe.experts.{expert}.w3",
    "decoder_block/experts/ffw_linear": "model.layers.{}.block_sparse_moe.experts.{expert}.w2",
}


def _read_spec(config: Config) -> ModelConfig:
    return ModelConfig(
        **llama.common_fields(config, max_positions=131_072, kv_heads=8, norm_epsilon=1e-5, rope_theta=1e6),
        window=config.optional_count("sliding_window"),
        experts=config.experts(count=8, top_k=2),
    )


def _write_config(model_config: ModelConfig) -> dict[str, Any]:
    return mistral.write_config(model_config) | experts_fields(model_config.experts)


FAMILY = Family("MixtralForCausalLM", _read_spec, _write_config, _MODULES, "mlp.experts")
