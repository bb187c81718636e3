"""Llama 1 to 3, and models in its form such as SmolLM2 and the smaller Granite Code."""

from dataclasses import replace
from typing import Any

from tpu_tune.families.common import hf, hf_rope, preset
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family, HfIds
from tpu_tune.families.common.layers import attention_of, mlp_of, rope_of
from tpu_tune.families.common.tokenizer_class import BpeRules, TokenizerClass, word_pattern
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.rope import Rope, RopeScaling

# Hugging Face


def _read_hf(config: ConfigReader) -> ModelConfig:
    attention = hf.with_biases(config, hf.read_attention(config, hf_rope.read(config)))
    mlp = replace(hf.read_mlp(config), bias=config.switch("mlp_bias", False))
    return hf.read_model(config, [LayerConfig(attention, mlp)] * hf.read_depth(config), max_positions=2048)


def write_hf(model: ModelConfig) -> dict[str, Any]:
    return hf.write_model(model) | {
        "attention_bias": attention_of(model).qkv_bias,
        "mlp_bias": mlp_of(model).bias,
    }


_HF = hf.HfFamily(
    model_type="llama",
    architecture="LlamaForCausalLM",
    read_config=_read_hf,
    write_config=write_hf,
    modules=hf.MODULES,
)

# KerasHub

_ROPE_BAND = ("rope_pretraining_sequence_length", "rope_low_freq_factor", "rope_high_freq_factor")


def _read_preset(config: ConfigReader) -> ModelConfig:
    rope = _read_preset_rope(config)
    layer = LayerConfig(preset.read_attention(config, rope), preset.read_mlp(config))
    return preset.read_model(
        config,
        [layer] * preset.read_depth(config),
        max_positions=_max_positions(rope),
        tied_head=config.switch("tie_word_embeddings", False),
    )


def _read_preset_rope(config: ConfigReader) -> Rope:
    for name in ("rope_position_scaling_factor", "rope_scaling_factor"):
        if config.number(name, 1.0) != 1:
            config.refuse(
                name, "KerasHub's Llama takes it and then does not scale, so its meaning is unclear"
            )
    factor = config.optional_number("rope_frequency_adjustment_factor")
    scaling = RopeScaling(factor, config.rope_band(*_ROPE_BAND)) if factor else None
    return Rope(config.number("rope_max_wavelength", 10_000), scaling)


def _max_positions(rope: Rope) -> int:
    """Those of Llama 3.1, 3 or 2, which a preset tells apart only by their rotation."""
    if rope.scaling:
        return 131_072
    return 8192 if rope.theta > 10_000 else 4096


def _write_preset(model: ModelConfig) -> dict[str, Any]:
    rope = rope_of(model)
    config = preset.write_model(model) | {
        "rope_max_wavelength": rope.theta,
        "tie_word_embeddings": model.tied_head,
    }
    if isinstance(rope.scaling, RopeScaling) and rope.scaling.band:
        config |= zip(_ROPE_BAND, rope.scaling.band, strict=True)
        config["rope_frequency_adjustment_factor"] = rope.scaling.factor
    return config


_KERAS_HUB = preset.KerasHubFamily(
    backbone="LlamaBackbone",
    model_types=("llama",),
    read_config=_read_preset,
    write_config=_write_preset,
    layer_group="llama_transformer_decoder",
    final_norm_group="llama_layer_norm",
    modules=preset.MODULES,
    tokenizers={"LlamaTokenizer": TokenizerClass(None, "<s>", "</s>", "llama2")},
)
_TOKENIZER_3 = TokenizerClass(
    BpeRules(word_pattern(r"\p{N}{1,3}"), ignore_merges=True),
    "<|begin_of_text|>",
    "<|end_of_text|>",
    "llama3",
    required_tokens=("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    takes_start_and_end=True,
)
_KERAS_HUB_3 = replace(_KERAS_HUB, backbone="Llama3Backbone", tokenizers={"Llama3Tokenizer": _TOKENIZER_3})

# Published models


def _sized(*, layers: int, hidden: int, heads: int, width: int, tied_head: bool = False) -> ModelConfig:
    layer = LayerConfig(Attention(heads=heads, kv_heads=8, head_dim=hidden // heads), Mlp(width=width))
    return ModelConfig(
        vocab=128_256, hidden=hidden, max_positions=131_072, layers=(layer,) * layers, tied_head=tied_head
    )


_1B = _sized(layers=16, hidden=2048, heads=32, width=8192, tied_head=True)
_3B = _sized(layers=28, hidden=3072, heads=24, width=8192, tied_head=True)
_8B = _sized(layers=32, hidden=4096, heads=32, width=14_336)
_70B = _sized(layers=80, hidden=8192, heads=64, width=28_672)

FAMILY = Family(
    hf=(_HF,),
    keras_hub=(_KERAS_HUB, _KERAS_HUB_3),
    known_sizes={
        r"llama3\.2_(instruct_)?1b|meta-llama/llama-3\.2-1b(-instruct)?": _1B,
        r"llama3\.2_(instruct_)?3b|meta-llama/llama-3\.2-3b(-instruct)?": _3B,
        r"llama3\.1_(instruct_)?8b|meta-llama/(meta-)?llama-3\.1-8b(-instruct)?": _8B,
        r"llama3\.1_(instruct_)?70b|meta-llama/(meta-)?llama-3\.[13]-70b(-instruct)?": _70B,
    },
    hf_ids=(
        HfIds("llama2_{instruct}{size}b_en", "meta-llama/Llama-2-{size}b", "-hf", "-chat-hf"),
        HfIds("llama3_{instruct}{size}b_en", "meta-llama/Meta-Llama-3-{size}B", "", "-Instruct"),
        HfIds("llama3.1_{instruct}{size}b", "meta-llama/Llama-3.1-{size}B", "", "-Instruct"),
        HfIds("llama3.2_{instruct}{size}b", "meta-llama/Llama-3.2-{size}B", "", "-Instruct"),
    ),
)
