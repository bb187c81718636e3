"""Mistral: Llama's form with a sliding attention window."""

from dataclasses import replace
from typing import Any

from tpu_tune.families.common import hf, hf_rope, preset
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family, HfIds
from tpu_tune.families.common.layers import attention_of, window_of
from tpu_tune.families.common.tokenizer_class import BpeRules, TokenizerClass
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.moe import Moe

# Hugging Face


def read_hf(config: ConfigReader) -> ModelConfig:
    attention = replace(
        hf.read_attention(config, hf_rope.read(config), kv_heads=8),
        window=config.optional_count("sliding_window", 4096),
    )
    layer = LayerConfig(attention, hf.read_mlp(config))
    return hf.read_model(config, [layer] * hf.read_depth(config), max_positions=131_072)


def write_hf(model: ModelConfig) -> dict[str, Any]:
    return hf.write_model(model) | {"sliding_window": window_of(model)}


_HF = hf.HfFamily(
    model_type="mistral",
    architecture="MistralForCausalLM",
    read_config=read_hf,
    write_config=write_hf,
    modules=hf.MODULES,
)

# KerasHub

TOKENIZER = TokenizerClass(None, "<s>", "</s>", "mistral")


def read_preset(config: ConfigReader, mlp: Mlp | Moe) -> ModelConfig:
    attention = replace(
        preset.read_attention(config, preset.read_rope(config)),
        window=config.optional_count("sliding_window", 512),
    )
    layers = [LayerConfig(attention, mlp)] * preset.read_depth(config)
    return preset.read_model(config, layers, max_positions=32_768, tied_head=False)


def write_preset(model: ModelConfig) -> dict[str, Any]:
    return preset.write_model(model) | preset.write_rope(model) | {"sliding_window": window_of(model)}


_KERAS_HUB = preset.KerasHubFamily(
    backbone="MistralBackbone",
    model_types=("mistral",),
    read_config=lambda config: read_preset(config, preset.read_mlp(config)),
    write_config=lambda model: write_preset(model) | {"head_dim": attention_of(model).head_dim},
    layer_group="mistral_transformer_decoder",
    final_norm_group="mistral_layer_normalization",
    modules=preset.MODULES,
    tokenizers={
        "MistralTokenizer": TOKENIZER,
        "MistralTekkenTokenizer": TOKENIZER._replace(bpe_rules=BpeRules(None, ignore_merges=True)),
    },
)

# Published models

_7B = ModelConfig(
    vocab=32_768,
    hidden=4096,
    max_positions=32_768,
    layers=(LayerConfig(Attention(heads=32, kv_heads=8, head_dim=128), Mlp(width=14_336)),) * 32,
    tied_head=False,
)

FAMILY = Family(
    hf=(_HF,),
    keras_hub=(_KERAS_HUB,),
    known_sizes={r"mistral_0\.3_(instruct_)?7b_en|mistralai/mistral-7b-(instruct-)?v0\.3": _7B},
    hf_ids=(
        HfIds("mistral_{instruct}{size}b_en", "mistralai/Mistral-{size}B", "-v0.1", "-Instruct-v0.1"),
        HfIds("mistral_0.3_{instruct}{size}b_en", "mistralai/Mistral-{size}B", "-v0.3", "-Instruct-v0.3"),
    ),
)
