"""KerasHub's Llama, Mistral and Mixtral backbones."""

import dataclasses
from typing import Any

from tpu_tune.families.config import Config, linear_rope
from tpu_tune.model.config import ModelConfig, Rope, RopeScaling
from tpu_tune.moe.experts import Experts, or_placeholder
from tpu_tune.presets.form import Form, sizes, sizes_config

LAYERS = {
    "pre_attention_norm": "_self_attention_layernorm",
    **{f"attention/{name}": f"_self_attention_layer/_{name}_dense" for name in ("query", "key", "value")},
    "attention/attention_output": "_self_attention_layer/_output_dense",
    "pre_ffw_norm": "_feedforward_layernorm",
    "ffw_gating": "_feedforward_gate_dense",
    "ffw_gating_2": "_feedforward_intermediate_dense",
    "ffw_linear": "_feedforward_output_dense",
}
_MIXTRAL_LAYERS = {
    **{layer: group.replace("layer/_", "layer/") for layer, group in LAYERS.items()},
    "router": "_sparse_moe_block/_sparse_feedforward_gate_dense",
    "experts/ffw_gating": "_sparse_moe_block/expert_bank/vars/0",
    "experts/ffw_gating_2": "_sparse_moe_block/expert_bank/vars/1",
    "experts/ffw_linear": "_sparse_moe_block/expert_bank/vars/2",
}
_BAND = ("rope_pretraining_sequence_length", "rope_low_freq_factor", "rope_high_freq_factor")


def rope(config: Config) -> Rope:
    return linear_rope(
        config.number("rope_max_wavelength", 10_000), config.number("rope_scaling_factor", 1.0)
    )


def rope_config(model_config: ModelConfig) -> dict[str, Any]:
    rope = model_config.rope or Rope()
    return {
        "rope_max_wavelength": rope.theta,
        "rope_scaling_factor": rope.scaling.factor if rope.scaling else 1.0,
    }


def _read_llama(config: Config) -> ModelConfig:
    for name in ("rope_position_scaling_factor", "rope_scaling_factor"):
        if config.number(name, 1.0) != 1:
            config.refuse(
                name, "KerasHub's Llama takes it and then does not scale, so its meaning is unclear"
            )
    factor = config.optional_number("rope_frequency_adjustment_factor")
    scaling = RopeScaling(factor, config.band(*_BAND)) if factor else None
    theta = config.number("rope_max_wavelength", 10_000)
    return ModelConfig(
        **sizes(config, max_positions=131_072 if scaling else 8192 if theta > 10_000 else 4096),
        rope=Rope(theta, scaling),
        tied_head=config.switch("tie_word_embeddings", False),
    )


def _write_llama(model_config: ModelConfig) -> dict[str, Any]:
    rope = model_config.rope or Rope()
    config = sizes_config(model_config) | {
        "rope_max_wavelength": rope.theta,
        "tie_word_embeddings": model_config.tied_head,
    }
    if rope.scaling and rope.scaling.band:
        config |= zip(_BAND, rope.scaling.band, strict=True)
        config["rope_frequency_adjustment_factor"] = rope.scaling.factor
    return config


def _read_mistral(config: Config) -> ModelConfig:
    window = config.optional_count("sliding_window", 512)
    return ModelConfig(
        **sizes(config, max_positions=32_768), rope=rope(config), window=window, tied_head=False
    )


def _write_mistral(model_config: ModelConfig) -> dict[str, Any]:
    return sizes_config(model_config) | rope_config(model_config) | {"sliding_window": model_config.window}


def _read_mixtral(config: Config) -> ModelConfig:
    balance = config.weight("router_aux_loss_coef", 0.02)
    experts = Experts(config.count("num_experts"), config.count("top_k", 2), balance_weight=balance)
    return dataclasses.replace(_read_mistral(config), experts=experts)


def _write_mixtral(model_config: ModelConfig) -> dict[str, Any]:
    experts = or_placeholder(model_config.experts)
    return _write_mistral(model_config) | {
        "num_experts": experts.count,
        "top_k": experts.top_k,
        "router_aux_loss_coef": experts.balance_weight,
    }


LLAMA = Form(
    model_types=("llama",),
    read_spec=_read_llama,
    write_config=_write_llama,
    block="llama_transformer_decoder",
    final_norm="llama_layer_norm",
    layers=LAYERS,
    tokenizers=("LlamaTokenizer",),
)
LLAMA3 = dataclasses.replace(LLAMA, tokenizers=("Llama3Tokenizer",))
MISTRAL = Form(
    model_types=("mistral",),
    read_spec=_read_mistral,
    write_config=lambda model_config: _write_mistral(model_config) | {"head_dim": model_config.head_dim},
    block="mistral_transformer_decoder",
    final_norm="mistral_layer_normalization",
    layers=LAYERS,
    tokenizers=("MistralTokenizer", "MistralTekkenTokenizer"),
)
MIXTRAL = Form(
    model_types=("mixtral",),
    read_spec=_read_mixtral,
    write_config=_write_mixtral,
    block="mixtral_transformer_decoder",
    final_norm="mixtral_layer_normalization",
    layers=_MIXTRAL_LAYERS,
    tokenizers=("MixtralTokenizer",),
)
