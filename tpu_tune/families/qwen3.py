"""Qwen3: Qwen2's form with normalized queries and keys in place of the biases."""

from dataclasses import replace
from typing import Any

from tpu_tune.families import qwen2
from tpu_tune.families.common import hf, hf_rope, preset
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family, HfIds
from tpu_tune.families.common.layers import attention_of, window_of
from tpu_tune.families.common.tokenizer_class import TokenizerClass
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig

# Hugging Face


def _read_hf(config: ConfigReader) -> ModelConfig:
    attention = hf.read_attention(config, hf_rope.read(config), kv_heads=32, head_dim=128)
    return qwen2.read_hf_model(config, replace(hf.with_biases(config, attention), query_key_norm=True))


def _write_hf(model: ModelConfig) -> dict[str, Any]:
    return qwen2.write_hf(model) | {"attention_bias": attention_of(model).qkv_bias}


_HF = hf.HfFamily(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    read_config=_read_hf,
    write_config=_write_hf,
    modules=hf.MODULES,
    write_layers=hf.write_depth_and_types,
)

# KerasHub

TOKENIZER = TokenizerClass(qwen2.BPE_RULES, None, "<|im_end|>", "chatml", required_tokens=("<|endoftext|>",))


def read_preset_attention(config: ConfigReader) -> Attention:
    return replace(qwen2.read_preset_attention(config), query_key_norm=True)


def _read_preset(config: ConfigReader) -> ModelConfig:
    layer = LayerConfig(read_preset_attention(config), preset.read_mlp(config))
    return qwen2.read_preset_model(config, [layer] * preset.read_depth(config), tied_head=True)


def write_preset(model: ModelConfig) -> dict[str, Any]:
    return qwen2.write_preset(model) | {"head_dim": attention_of(model).head_dim}


def caveat(model: ModelConfig) -> str | None:
    if not window_of(model) and model.norm.epsilon != 1e-5:
        return "takes 1e-05 as the epsilon of Qwen3's query and key norms, whatever the config says"
    return qwen2.caveat(model)


_KERAS_HUB = preset.KerasHubFamily(
    backbone="Qwen3Backbone",
    model_types=("qwen3",),
    read_config=_read_preset,
    write_config=write_preset,
    layer_group="qwen3_transformer_decoder",
    final_norm_group="qwen3_layer_norm",
    modules=preset.MODULES,
    tokenizers={"Qwen3Tokenizer": TOKENIZER},
    caveat=caveat,
)

FAMILY = Family(
    hf=(_HF,),
    keras_hub=(_KERAS_HUB,),
    hf_ids=(HfIds("qwen3_{instruct}{size}b_en", "Qwen/Qwen3-{size}B", "", ""),),
)
