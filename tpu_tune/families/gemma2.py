"""Gemma 2: Gemma's form with post-norms, soft caps, and a sliding window in every other layer.

Its KerasHub backbone is that of Gemma 1.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tpu_tune.families import gemma
from tpu_tune.families.common import hf, hf_rope
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family, HfIds
from tpu_tune.families.common.layers import all_but_last_of, attention_of, local_and_global, window_of
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.rope import Rope


def with_post_norms(attentions: Iterable[Attention], mlp: Mlp) -> tuple[LayerConfig, ...]:
    return tuple(LayerConfig(attention, mlp, post_norms=("attention", "ffw")) for attention in attentions)


# Hugging Face


def read_hf_attention(config: ConfigReader, rope: Rope) -> Attention:
    attention = hf.with_biases(config, hf.read_attention(config, rope, kv_heads=4, head_dim=256))
    return replace(attention, scale=config.number("query_pre_attn_scalar", 256) ** -0.5)


def read_hf_model(
    config: ConfigReader,
    attention: Attention,
    *,
    period: int,
    max_positions: int,
    local_rope: Rope | None = None,
) -> ModelConfig:
    """With `attention` in the global layers: the last of each `period`, unless the config lists them."""
    config.allow("sliding_window_size")  # Published beside sliding_window, and read by nothing.
    is_local = hf.read_is_local(config, all_but_last_of(period, hf.read_depth(config)))
    attentions = local_and_global(
        attention, is_local, config.optional_count("sliding_window", 4096), local_rope
    )
    mlp = replace(hf.read_mlp(config), activation=config.activation("hidden_activation", "gelu_pytorch_tanh"))
    layers = with_post_norms(attentions, mlp)
    return gemma.as_gemma(hf.read_model(config, layers, max_positions=max_positions, tied_head=True))


def _read_hf(config: ConfigReader) -> ModelConfig:
    attention = replace(
        read_hf_attention(config, hf_rope.read(config)),
        soft_cap=config.optional_number("attn_logit_softcapping", 50.0),
    )
    model = read_hf_model(config, attention, period=2, max_positions=8192)
    return replace(model, logit_cap=config.optional_number("final_logit_softcapping", 30.0))


def write_hf(model: ModelConfig) -> dict[str, Any]:
    attention = attention_of(model)
    return gemma.write_hf(model) | {
        "query_pre_attn_scalar": round(attention.scale**-2) if attention.scale else attention.head_dim,
        "sliding_window": window_of(model) or model.max_positions,
        "layer_types": hf.write_layer_types(model),
        "attn_logit_softcapping": attention.soft_cap,
        "final_logit_softcapping": model.logit_cap,
    }


HF_MODULES = hf.MODULES | {
    "post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "pre_ffw_norm": "model.layers.{}.pre_feedforward_layernorm",
    "post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
}
_HF = hf.HfFamily(
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    read_config=_read_hf,
    write_config=write_hf,
    modules=HF_MODULES,
    write_layers=hf.write_depth_and_types,
)

# Published models


def _sized(*, layers: int, hidden: int, heads: int, head_dim: int, width: int) -> ModelConfig:
    attention = Attention(heads=heads, kv_heads=heads // 2, head_dim=head_dim, soft_cap=50.0)
    attentions = local_and_global(attention, all_but_last_of(2, layers), window=4096)
    model = ModelConfig(
        vocab=256_000,
        hidden=hidden,
        max_positions=8192,
        layers=with_post_norms(attentions, Mlp(width=width, activation="gelu_tanh")),
        logit_cap=30.0,
    )
    return gemma.as_gemma(model)


_2B = _sized(layers=26, hidden=2304, heads=8, head_dim=256, width=9216)
_9B = _sized(layers=42, hidden=3584, heads=16, head_dim=256, width=14_336)
_27B = _sized(layers=46, hidden=4608, heads=32, head_dim=128, width=36_864)

FAMILY = Family(
    hf=(_HF,),
    known_sizes={
        r"gemma2_(instruct_)?2b_en|google/gemma-2-2b(-it)?": _2B,
        r"gemma2_(instruct_)?9b_en|google/gemma-2-9b(-it)?": _9B,
        r"gemma2_(instruct_)?27b_en|google/gemma-2-27b(-it)?": _27B,
    },
    hf_ids=(HfIds("gemma2_{instruct}{size}b_en", "google/gemma-2-{size}b", "", "-it"),),
)
