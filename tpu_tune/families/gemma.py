"""Gemma 1: Llama's form with scaled embeddings, norms stored less 1, and a tanh GELU.

KerasHub has one backbone for Gemma 1 and 2, which is here.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tpu_tune.families.common import hf, hf_rope, preset
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family, HfIds
from tpu_tune.families.common.layers import all_but_last_of, attention_of, local_and_global, mlp_of, window_of
from tpu_tune.families.common.tokenizer_class import TokenizerClass
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.rope import Rope


def as_gemma(model: ModelConfig) -> ModelConfig:
    """With what every Gemma has outside its layers."""
    return replace(model, norm=replace(model.norm, offset=1.0), embedding_scale=model.hidden**0.5)


# Hugging Face


def _read_hf(config: ConfigReader) -> ModelConfig:
    attention = hf.read_attention(config, hf_rope.read(config), kv_heads=16, head_dim=256)
    layer = LayerConfig(hf.with_biases(config, attention), _read_hf_mlp(config))
    return as_gemma(
        hf.read_model(config, [layer] * hf.read_depth(config), max_positions=8192, tied_head=True)
    )


def _read_hf_mlp(config: ConfigReader) -> Mlp:
    activation = config.activation("hidden_act", "gelu")
    # The first releases say "gelu" but were trained with the tanh form, and transformers corrects that too.
    if activation == "gelu":
        activation = "gelu_tanh"
    if config.get("hidden_activation") and config.activation("hidden_activation", "") != activation:
        config.refuse("hidden_activation", "it disagrees with hidden_act; make the two the same")
    return replace(hf.read_mlp(config), activation=activation)


def write_hf(model: ModelConfig) -> dict[str, Any]:
    config = hf.write_model(model)
    return config | {
        "hidden_activation": config["hidden_act"],
        "attention_bias": attention_of(model).qkv_bias,
    }


_HF = hf.HfFamily(
    model_type="gemma",
    architecture="GemmaForCausalLM",
    read_config=_read_hf,
    write_config=write_hf,
    modules=hf.MODULES,
)

# KerasHub

TOKENIZER = TokenizerClass(None, "<bos>", "<eos>", "gemma", required_tokens=("<pad>",))


def read_preset_attention(config: ConfigReader, rope: Rope) -> Attention:
    attention = preset.read_attention(config, rope)
    if not config.switch("query_head_dim_normalize", True):
        attention = replace(attention, scale=(config.count("hidden_dim") // attention.heads) ** -0.5)
    return replace(attention, soft_cap=config.optional_number("attention_logit_soft_cap"))


def read_preset_window(config: ConfigReader, default: int) -> int | None:
    window = config.count("sliding_window_size", default)
    return window if config.switch("use_sliding_window_attention", False) else None


def read_preset_model(
    config: ConfigReader, attentions: Iterable[Attention], *, width: int, max_positions: int
) -> ModelConfig:
    mlp = Mlp(width=width, activation="gelu_tanh")
    post_norms = tuple(name for name in ("attention", "ffw") if config.switch(f"use_post_{name}_norm", False))
    layers = [LayerConfig(attention, mlp, post_norms) for attention in attentions]
    model = preset.read_model(config, layers, max_positions=max_positions, tied_head=True)
    if model.norm.epsilon != 1e-6:
        config.refuse(
            "layer_norm_epsilon", "KerasHub uses it in the last norm alone, and 1e-06 in the others"
        )
    return replace(as_gemma(model), logit_cap=config.optional_number("final_logit_soft_cap"))


def _read_preset(config: ConfigReader) -> ModelConfig:
    attentions = local_and_global(
        read_preset_attention(config, Rope()),
        all_but_last_of(2, preset.read_depth(config)),
        read_preset_window(config, 4096),
    )
    width = config.count("intermediate_dim") // 2  # It counts the gate's width as well.
    return read_preset_model(config, attentions, width=width, max_positions=8192)


def write_preset(model: ModelConfig) -> dict[str, Any]:
    attention, window, post_norms = attention_of(model), window_of(model), model.layers[0].post_norms
    return preset.write_model(model) | {
        "head_dim": attention.head_dim,
        "layer_norm_epsilon": 1e-6,
        "query_head_dim_normalize": attention.scale is None,
        "use_post_attention_norm": "attention" in post_norms,
        "use_post_ffw_norm": "ffw" in post_norms,
        "attention_logit_soft_cap": attention.soft_cap,
        "final_logit_soft_cap": model.logit_cap,
        "use_sliding_window_attention": bool(window),
        "sliding_window_size": window or model.max_positions,
    }


def _caveat(model: ModelConfig) -> str | None:
    if attention_of(model).scale:
        return "ignores query_head_dim_normalize, which this model turns off"
    return None


KERAS_HUB = preset.KerasHubFamily(
    backbone="GemmaBackbone",
    model_types=("gemma", "gemma2"),
    read_config=_read_preset,
    write_config=lambda model: write_preset(model) | {"intermediate_dim": 2 * mlp_of(model).width},
    layer_group="gemma_decoder_block",
    final_norm_group="rms_normalization",
    modules={
        "pre_attention_norm": "pre_attention_norm",
        "attention/query": "attention/query_dense",
        "attention/key": "attention/key_dense",
        "attention/value": "attention/value_dense",
        "attention/attention_output": "attention/output_dense",
        "attention/query_norm": "attention/query_norm",
        "attention/key_norm": "attention/key_norm",
        "post_attention_norm": "post_attention_norm",
        "pre_ffw_norm": "pre_ffw_norm",
        "ffw_gating": "gating_ffw",
        "ffw_gating_2": "gating_ffw_2",
        "ffw_linear": "ffw_linear",
        "post_ffw_norm": "post_ffw_norm",
    },
    tokenizers={"GemmaTokenizer": TOKENIZER},
    heads_first=True,
    caveat=_caveat,
)

# Published models


def _sized(*, layers: int, hidden: int, heads: int, kv_heads: int, width: int) -> ModelConfig:
    attention = Attention(heads=heads, kv_heads=kv_heads, head_dim=256)
    layer = LayerConfig(attention, Mlp(width=width, activation="gelu_tanh"))
    return as_gemma(ModelConfig(vocab=256_000, hidden=hidden, max_positions=8192, layers=(layer,) * layers))


_2B = _sized(layers=18, hidden=2048, heads=8, kv_heads=1, width=16_384)
_7B = _sized(layers=28, hidden=3072, heads=16, kv_heads=16, width=24_576)

FAMILY = Family(
    hf=(_HF,),
    keras_hub=(KERAS_HUB,),
    known_sizes={
        r"gemma_(1\.1_)?(instruct_)?2b_en|google/gemma-(1\.1-)?2b(-it)?": _2B,
        r"gemma_(1\.1_)?(instruct_)?7b_en|google/gemma-(1\.1-)?7b(-it)?": _7B,
    },
    hf_ids=(
        HfIds("gemma_{instruct}{size}b_en", "google/gemma-{size}b", "", "-it"),
        HfIds("gemma_1.1_{instruct}{size}b_en", "google/gemma-1.1-{size}b", "", "-it"),
    ),
)
