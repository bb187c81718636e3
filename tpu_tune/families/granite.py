"""Granite 3: Llama's form with four multipliers."""

from dataclasses import replace
from typing import Any

from tpu_tune.families import llama
from tpu_tune.families.common import hf, hf_rope
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family
from tpu_tune.families.common.layers import attention_of
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.moe import Moe


def read_hf_model(config: ConfigReader, mlp: Mlp | Moe, rotates: bool = True) -> ModelConfig:
    rope = hf_rope.read(config)
    attention = replace(
        hf.with_biases(config, hf.read_attention(config, rope if rotates else None)),
        scale=config.number("attention_multiplier", 1.0),
    )
    layer = LayerConfig(attention, mlp, residual_scale=config.number("residual_multiplier", 1.0))
    return replace(
        hf.read_model(config, [layer] * hf.read_depth(config), max_positions=2048),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


def _read_hf(config: ConfigReader) -> ModelConfig:
    return read_hf_model(config, replace(hf.read_mlp(config), bias=config.switch("mlp_bias", False)))


def write_hf(model: ModelConfig) -> dict[str, Any]:
    attention = attention_of(model)
    return llama.write_hf(model) | {
        "embedding_multiplier": model.embedding_scale,
        "attention_multiplier": attention.scale or attention.head_dim**-0.5,
        "residual_multiplier": model.layers[0].residual_scale,
        "logits_scaling": 1 / model.logit_scale,
    }


_HF = hf.HfFamily(
    model_type="granite",
    architecture="GraniteForCausalLM",
    read_config=_read_hf,
    write_config=write_hf,
    modules=hf.MODULES,
)

FAMILY = Family(hf=(_HF,))
