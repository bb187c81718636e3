"""Gemma 2: Gemma's form with norms after each branch, soft caps, and a window in every other block."""

from typing import Any

from tpu_tune.families import gemma, llama
from tpu_tune.families.config import Config, layer_types
from tpu_tune.families.family import Family
from tpu_tune.model.config import ModelConfig

MODULES = llama.MODULES | {
    "decoder_block/post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "decoder_block/pre_ffw_norm": "model.layers.{}.pre_feedforward_layernorm",
    "decoder_block/post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
}


def local_blocks(layers: int, period: int) -> tuple[bool, ...]:
    """The last block of each period sees everything."""
    return tuple((block + 1) % period > 0 for block in range(layers))


def common_fields(config: Config, period: int, **usual: Any) -> dict[str, Any]:
    config.allow("sliding_window_size")  # Published beside sliding_window, and read by nothing.
    fields = llama.common_fields(config, kv_heads=4, head_dim=256, tied_head=True, **usual)
    return {
        **fields,
        **gemma.form(fields["hidden"]),
        **llama.attention_biases(config),
        "activation": config.activation("hidden_activation", "gelu_pytorch_tanh"),
        "post_norms": ("attention", "ffw"),
        "attention_scale": config.number("query_pre_attn_scalar", 256) ** -0.5,
        "window": config.optional_count("sliding_window", 4096),
        "local": config.local_blocks(local_blocks(fields["layers"], period)),
    }


def _read_spec(config: Config) -> ModelConfig:
    return ModelConfig(
        **common_fields(config, period=2, max_positions=8192),
        attention_cap=config.optional_number("attn_logit_softcapping", 50.0),
        logit_cap=config.optional_number("final_logit_softcapping", 30.0),
    )


def write_config(model_config: ModelConfig) -> dict[str, Any]:
    return gemma.write_config(model_config) | {
        "query_pre_attn_scalar": round(model_config.attention_scale**-2)
        if model_config.attention_scale
        else model_config.head_dim,
        "sliding_window": model_config.window or model_config.max_positions,
        "layer_types": layer_types(model_config.local_blocks),
        "attn_logit_softcapping": model_config.attention_cap,
        "final_logit_softcapping": model_config.logit_cap,
    }


FAMILY = Family("Gemma2ForCausalLM", _read_spec, write_config, MODULES)
