"""Qwen3-MoE: Qwen3's form with many small experts, and a dense MLP in any layers that the config names."""

import math
from dataclasses import replace
from typing import Any

from tpu_tune.families import qwen2, qwen3
from tpu_tune.families.common import hf, hf_rope, preset
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family
from tpu_tune.families.common.layers import attention_of, moe_of
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.moe import Moe
from tpu_tune.moe.experts import Experts

# Which layers have experts, in the fields that both forms share


def _read_is_sparse(config: ConfigReader, depth: int) -> list[bool]:
    """Every `decoder_sparse_step`-th layer has experts, unless it is among `mlp_only_layers`."""
    step = config.count("decoder_sparse_step", 1)
    dense = config.layer_numbers("mlp_only_layers", depth)
    return [(number + 1) % step == 0 and number not in dense for number in range(depth)]


def _write_is_sparse(model: ModelConfig) -> dict[str, Any]:
    """The step says as much as it can, since KerasHub's converter from transformers ignores the list."""
    sparse = model.expert_layers
    step = math.gcd(*(number + 1 for number in sparse)) if sparse else 1
    dense = [number for number in range(step - 1, len(model.layers), step) if number not in sparse]
    return {"decoder_sparse_step": step, "mlp_only_layers": dense}


# Hugging Face


def _read_hf(config: ConfigReader) -> ModelConfig:
    if not config.switch("use_qk_norm", True):
        config.refuse("use_qk_norm", "this family always normalizes queries and keys")
    config.allow("max_window_layers")  # This family's window covers every layer.
    attention = replace(
        hf.with_biases(config, hf.read_attention(config, hf_rope.read(config), kv_heads=4)),
        window=qwen2.read_hf_window(config),
        query_key_norm=True,
    )
    dense = hf.read_mlp(config)
    moe = _read_hf_moe(config, dense) or dense
    is_sparse = _read_is_sparse(config, hf.read_depth(config))
    layers = [LayerConfig(attention, moe if flag else dense) for flag in is_sparse]
    return hf.read_model(config, layers, max_positions=qwen2.MAX_POSITIONS)


def _read_hf_moe(config: ConfigReader, dense: Mlp) -> Moe | None:
    if config.get("num_local_experts", config.get("num_experts")) == 0:
        config.allow("num_experts_per_tok|router_aux_loss_coef|norm_topk_prob|moe_intermediate_size")
        return None
    experts = hf.read_experts(config, count=128, top_k=8)
    return Moe(
        experts=replace(experts, renormalize=config.switch("norm_topk_prob", False)),
        width=config.count("moe_intermediate_size", 768),
        activation=dense.activation,
    )


def _write_hf(model: ModelConfig) -> dict[str, Any]:
    moe = moe_of(model)
    return {
        **hf.write_model(model),
        **hf.write_experts(model, count_field="num_experts"),
        "moe_intermediate_size": moe.width,
        "norm_topk_prob": moe.experts.renormalize,
        "attention_bias": attention_of(model).qkv_bias,
        **qwen2.write_hf_window(model),
        **_write_is_sparse(model),
    }


_HF_MODULES = hf.MODULES | {
    "router": "model.layers.{}.mlp.gate",
    "experts/ffw_gating": "model.layers.{}.mlp.experts.{expert}.gate_proj",
    "experts/ffw_gating_2": "model.layers.{}.mlp.experts.{expert}.up_proj",
    "experts/ffw_linear": "model.layers.{}.mlp.experts.{expert}.down_proj",
}
_HF = hf.HfFamily(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    read_config=_read_hf,
    write_config=_write_hf,
    modules=_HF_MODULES,
    write_layers=lambda model: hf.write_depth(model) | _write_is_sparse(model),
    experts_module="mlp.experts",
)

# KerasHub


def _read_preset(config: ConfigReader) -> ModelConfig:
    attention, dense = qwen3.read_preset_attention(config), preset.read_mlp(config)
    moe = _read_preset_moe(config) or dense
    is_sparse = _read_is_sparse(config, preset.read_depth(config))
    layers = [LayerConfig(attention, moe if flag else dense) for flag in is_sparse]
    return qwen2.read_preset_model(config, layers, tied_head=False)


def _read_preset_moe(config: ConfigReader) -> Moe | None:
    if config.get("num_experts") == 0:
        config.allow("top_k|norm_top_k_prob|router_aux_loss_coefficient|moe_intermediate_dim")
        return None
    experts = Experts(
        config.count("num_experts"),
        config.count("top_k", 4),
        renormalize=config.switch("norm_top_k_prob", False),
        balance_weight=config.number_or_zero("router_aux_loss_coefficient", 0.001),
    )
    return Moe(experts=experts, width=config.count("moe_intermediate_dim"))


def _write_preset(model: ModelConfig) -> dict[str, Any]:
    moe = moe_of(model)
    return {
        **qwen3.write_preset(model),
        "moe_intermediate_dim": moe.width,
        "num_experts": moe.experts.count,
        "top_k": moe.experts.top_k,
        "norm_top_k_prob": moe.experts.renormalize,
        "router_aux_loss_coefficient": moe.experts.balance_weight,
        **_write_is_sparse(model),
    }


_PRESET_MODULES = preset.MODULES | {
    "ffw_gating": "mlp/_feedforward_gate_dense",
    "ffw_gating_2": "mlp/_feedforward_intermediate_dense",
    "ffw_linear": "mlp/_feedforward_output_dense",
    "router": "mlp/_sparse_feedforward_gate_dense",
    "experts/ffw_gating": "mlp/expert_bank/vars/0",
    "experts/ffw_gating_2": "mlp/expert_bank/vars/0",
    "experts/ffw_linear": "mlp/expert_bank/vars/1",
}
_KERAS_HUB = preset.KerasHubFamily(
    backbone="Qwen3MoeBackbone",
    model_types=("qwen3_moe",),
    read_config=_read_preset,
    write_config=_write_preset,
    layer_group="qwen3_moe_transformer_decoder",
    final_norm_group="qwen3_moe_layer_norm",
    modules=_PRESET_MODULES,
    tokenizers={"Qwen3MoeTokenizer": qwen3.TOKENIZER},
    caveat=qwen3.caveat,
)

# Published models

_30B_LAYER = LayerConfig(
    Attention(heads=32, kv_heads=4, head_dim=128, query_key_norm=True),
    Moe(experts=Experts(128, 8, balance_weight=0.001), width=768),
)
_30B = ModelConfig(
    vocab=151_936, hidden=2048, max_positions=40_960, layers=(_30B_LAYER,) * 48, tied_head=False
)

FAMILY = Family(
    hf=(_HF,),
    keras_hub=(_KERAS_HUB,),
    known_sizes={r"qwen3_moe_30b_a3b_en|qwen/qwen3-30b-a3b(-base)?": _30B},
)
