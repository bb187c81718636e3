"""Gemma 2: Gemma's form with norms after each branch, soft caps, and a window in every other block."""

from typing import Any

from tpu_tune.families import gemma, llama
from tpu_tune.families.config import Config, layer_types
from tpu_tune.families.family import Family
from tpu_tune.model.spec import Spec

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


def _read_spec(config: Config) -> Spec:
    return Spec(
        **common_fields(config, period=2, max_positions=8192),
        attention_cap=config.optional_number("attn_logit_softcapping", 50.0),
        logit_cap=config.optional_number("final_logit_softcapping", 30.0),
    )


def write_config(spec: Spec) -> dict[str, Any]:
    return gemma.write_config(spec) | {
        "query_pre_attn_scalar": round(spec.attention_scale**-2) if spec.attention_scale else spec.head_dim,
        "sliding_window": spec.window or spec.max_positions,
        "layer_types": layer_types(spec.local_blocks),
        "attn_logit_softcapping": spec.attention_cap,
        "final_logit_softcapping": spec.logit_cap,
    }


FAMILY = Family("Gemma2ForCausalLM", _read_spec, write_config, MODULES)
