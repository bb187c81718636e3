"""Mixtral: Mistral's form with experts, whose chosen scores are renormalized."""

from dataclasses import replace
from typing import Any

from tpu_tune.families import mistral
from tpu_tune.families.common import hf, hf_rope, preset
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family, HfIds
from tpu_tune.families.common.layers import as_experts, moe_of
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.moe import Moe
from tpu_tune.moe.experts import Experts

# Hugging Face


def _read_hf(config: ConfigReader) -> ModelConfig:
    attention = replace(
        hf.read_attention(config, hf_rope.read(config, theta=1e6), kv_heads=8),
        window=config.optional_count("sliding_window"),
    )
    moe = as_experts(hf.read_mlp(config), hf.read_experts(config, count=8, top_k=2))
    layers = [LayerConfig(attention, moe)] * hf.read_depth(config)
    return hf.read_model(config, layers, max_positions=131_072, norm_epsilon=1e-5)


def _write_hf(model: ModelConfig) -> dict[str, Any]:
    return mistral.write_hf(model) | hf.write_experts(model)


_HF_MODULES = hf.MODULES | {
    "router": "model.layers.{}.block_sparse_moe.gate",
    "experts/ffw_gating": "model.layers.{}.block_sparse_moe.experts.{expert}.w1",
    "experts/ffw_gating_2": "model.layers.{}.block_sparse_moe.experts.{expert}.w3",
    "experts/ffw_linear": "model.layers.{}.block_sparse_moe.experts.{expert}.w2",
}
_HF = hf.HfFamily(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    read_config=_read_hf,
    write_config=_write_hf,
    modules=_HF_MODULES,
    experts_module="mlp.experts",
)

# KerasHub


def _read_preset(config: ConfigReader) -> ModelConfig:
    experts = Experts(
        config.count("num_experts"),
        config.count("top_k", 2),
        balance_weight=config.number_or_zero("router_aux_loss_coef", 0.02),
    )
    return mistral.read_preset(config, as_experts(preset.read_mlp(config), experts))


def _write_preset(model: ModelConfig) -> dict[str, Any]:
    experts = moe_of(model).experts
    return mistral.write_preset(model) | {
        "num_experts": experts.count,
        "top_k": experts.top_k,
        "router_aux_loss_coef": experts.balance_weight,
    }


_PRESET_MODULES = preset.MODULES | {
    "attention/query": "_self_attention_layer/query_dense",
    "attention/key": "_self_attention_layer/key_dense",
    "attention/value": "_self_attention_layer/value_dense",
    "attention/attention_output": "_self_attention_layer/output_dense",
    "router": "_sparse_moe_block/_sparse_feedforward_gate_dense",
    "experts/ffw_gating": "_sparse_moe_block/expert_bank/vars/0",
    "experts/ffw_gating_2": "_sparse_moe_block/expert_bank/vars/1",
    "experts/ffw_linear": "_sparse_moe_block/expert_bank/vars/2",
}
_KERAS_HUB = preset.KerasHubFamily(
    backbone="MixtralBackbone",
    model_types=("mixtral",),
    read_config=_read_preset,
    write_config=_write_preset,
    layer_group="mixtral_transformer_decoder",
    final_norm_group="mixtral_layer_normalization",
    modules=_PRESET_MODULES,
    tokenizers={"MixtralTokenizer": mistral.TOKENIZER},
)

# Published models

_8X7B_LAYER = LayerConfig(
    Attention(heads=32, kv_heads=8, head_dim=128),
    Moe(experts=Experts(8, 2, balance_weight=0.02), width=14_336),
)
_8X7B = ModelConfig(
    vocab=32_000, hidden=4096, max_positions=32_768, layers=(_8X7B_LAYER,) * 32, tied_head=False
)

FAMILY = Family(
    hf=(_HF,),
    keras_hub=(_KERAS_HUB,),
    known_sizes={r"mixtral_8_(instruct_)?7b_en|mistralai/mixtral-8x7b-(instruct-)?v0\.1": _8X7B},
    hf_ids=(
        HfIds("mixtral_8_{instruct}{size}b_en", "mistralai/Mixtral-8x{size}B", "-v0.1", "-Instruct-v0.1"),
    ),
)
