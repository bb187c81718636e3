"""Qwen2 and Qwen2.5: Llama's form with biases on the query, key and value, and windows in later layers."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tpu_tune.families.common import hf, hf_rope, preset
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family, HfIds
from tpu_tune.families.common.layers import local_and_global, window_of
from tpu_tune.families.common.tokenizer_class import BpeRules, TokenizerClass, word_pattern
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig

MAX_POSITIONS = 32_768

# Hugging Face


def read_hf_window(config: ConfigReader) -> int | None:
    window = config.optional_count("sliding_window", 4096)
    return window if config.switch("use_sliding_window", False) else None


def read_hf_model(config: ConfigReader, attention: Attention) -> ModelConfig:
    """With `attention` in the global layers."""
    first_local = config.get("max_window_layers", 28)
    if type(first_local) is not int:
        config.refuse("max_window_layers", "it must be a whole number")
    is_local = hf.read_is_local(config, [number >= first_local for number in range(hf.read_depth(config))])
    mlp = hf.read_mlp(config)
    layers = [
        LayerConfig(each, mlp) for each in local_and_global(attention, is_local, read_hf_window(config))
    ]
    return hf.read_model(config, layers, max_positions=MAX_POSITIONS)


def _read_hf(config: ConfigReader) -> ModelConfig:
    attention = hf.read_attention(config, hf_rope.read(config), kv_heads=32)
    return read_hf_model(config, replace(attention, qkv_bias=True))


def write_hf_window(model: ModelConfig) -> dict[str, Any]:
    window = window_of(model)
    return {"use_sliding_window": bool(window), "sliding_window": window}


def write_hf(model: ModelConfig) -> dict[str, Any]:
    layer_types = hf.write_layer_types(model)
    return {
        **hf.write_model(model),
        **write_hf_window(model),
        "max_window_layers": layer_types.count(hf.GLOBAL),
        "layer_types": layer_types,
    }


_HF = hf.HfFamily(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    read_config=_read_hf,
    write_config=write_hf,
    modules=hf.MODULES,
    write_layers=hf.write_depth_and_types,
)

# KerasHub

BPE_RULES = BpeRules(
    word_pattern(r"\p{N}"),
    normalizes_nfc=True,
    plain_tokens=(
        *("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
        *("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>"),
        *("<|repo_name|>", "<|file_sep|>"),
    ),
)


def read_preset_attention(config: ConfigReader) -> Attention:
    attention = preset.read_attention(config, preset.read_rope(config))
    window = config.optional_count("sliding_window_size")
    if window and window < MAX_POSITIONS:  # Its default spans every position.
        return replace(attention, window=window)
    return attention


def read_preset_model(config: ConfigReader, layers: Iterable[LayerConfig], *, tied_head: bool) -> ModelConfig:
    tied_head = config.switch("tie_word_embeddings", tied_head)
    return preset.read_model(config, layers, max_positions=MAX_POSITIONS, tied_head=tied_head)


def _read_preset(config: ConfigReader) -> ModelConfig:
    attention = replace(read_preset_attention(config), qkv_bias=True)
    if not config.switch("use_sliding_window_attention", False):
        attention = replace(attention, window=None)
    layer = LayerConfig(attention, preset.read_mlp(config))
    return read_preset_model(config, [layer] * preset.read_depth(config), tied_head=True)


def write_preset(model: ModelConfig) -> dict[str, Any]:
    return {
        **preset.write_model(model),
        **preset.write_rope(model),
        "tie_word_embeddings": model.tied_head,
        "sliding_window_size": window_of(model),
    }


def caveat(model: ModelConfig) -> str | None:
    return "ignores a Qwen's sliding window on JAX" if window_of(model) else None


_KERAS_HUB = preset.KerasHubFamily(
    backbone="QwenBackbone",
    model_types=("qwen2",),
    read_config=_read_preset,
    write_config=lambda model: write_preset(model) | {"use_sliding_window_attention": bool(window_of(model))},
    layer_group="qwen_transformer_decoder",
    final_norm_group="qwen_layer_norm",
    modules=preset.MODULES,
    tokenizers={"QwenTokenizer": TokenizerClass(BPE_RULES, None, "<|endoftext|>", "chatml")},
    caveat=caveat,
)

FAMILY = Family(
    hf=(_HF,),
    keras_hub=(_KERAS_HUB,),
    hf_ids=(
        HfIds("qwen2.5_{instruct}{size}b_en", "Qwen/Qwen2.5-{size}B", "", "-Instruct"),
        HfIds("qwen2.5_coder_{instruct}{size}b", "Qwen/Qwen2.5-Coder-{size}B", "", "-Instruct"),
    ),
)
