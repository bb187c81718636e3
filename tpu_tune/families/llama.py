"""Llama 1 to 3, and models in its form such as SmolLM2 and the smaller Granite Code."""

from typing import Any

from tpu_tune.families.config import Config, rope_fields
from tpu_tune.families.family import Family
from tpu_tune.model.config import ModelConfig, Rope

MODULES = {
    "token_embedding/embeddings": "model.embed_tokens",
    "token_embedding/reverse_embeddings": "lm_head",
    "decoder_block/pre_attention_norm": "model.layers.{}.input_layernorm",
    "decoder_block/attention/query": "model.layers.{}.self_attn.q_proj",
    "decoder_block/attention/key": "model.layers.{}.self_attn.k_proj",
    "decoder_block/attention/value": "model.layers.{}.self_attn.v_proj",
    "decoder_block/attention/attention_output": "model.layers.{}.self_attn.o_proj",
    "decoder_block/pre_ffw_norm": "model.layers.{}.post_attention_layernorm",
    "decoder_block/ffw_gating": "model.layers.{}.mlp.gate_proj",
    "decoder_block/ffw_gating_2": "model.layers.{}.mlp.up_proj",
    "decoder_block/ffw_linear": "model.layers.{}.mlp.down_proj",
    "final_normalization": "model.norm",
}


def common_fields(
    config: Config,
    *,
    max_positions: int,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    norm_epsilon: float = 1e-6,
    rope_theta: float = 10_000.0,
    rope: Rope | None = None,
    tied_head: bool = False,
) -> dict[str, Any]:
    """The spec's fields that other families spell as Llama does. The keywords are a family's defaults."""
    hidden, heads = (
        config.count("hidden_size"),
        config.heads("num_attention_heads", "num_key_value_heads", kv_heads),
    )
    return heads | {
        "vocab": config.count("vocab_size"),
        "layers": config.count("num_hidden_layers"),
        "hidden": hidden,
        "head_dim": config.head_dim(head_dim or hidden // heads["heads"]),
        "ffw": config.count("intermediate_size"),
        "max_positions": config.count("max_position_embeddings", max_positions),
        "activation": config.activation("hidden_act", "silu"),
        "norm_epsilon": config.number("rms_norm_eps", norm_epsilon),
        "rope": rope or config.rope(rope_theta),
        "tied_head": config.switch("tie_word_embeddings", tied_head),
    }


def attention_biases(config: Config) -> dict[str, Any]:
    return dict.fromkeys(("attention_bias", "output_bias"), config.switch("attention_bias", False))


def common_config(model_config: ModelConfig) -> dict[str, Any]:
    return {
        "vocab_size": model_config.vocab,
        "num_hidden_layers": model_config.layers,
        "hidden_size": model_config.hidden,
        "num_attention_heads": model_config.heads,
        "num_key_value_heads": model_config.kv_heads,
        "head_dim": model_config.head_dim,
        "intermediate_size": model_config.ffw,
        "max_position_embeddings": model_config.max_positions,
        "hidden_act": model_config.activation.replace("gelu_tanh", "gelu_pytorch_tanh"),
        "rms_norm_eps": model_config.norm_epsilon,
        "tie_word_embeddings": model_config.tied_head,
        **rope_fields(model_config.rope),
    }


def _read_spec(config: Config) -> ModelConfig:
    fields = common_fields(config, max_positions=2048)
    return ModelConfig(**fields, **attention_biases(config), ffw_bias=config.switch("mlp_bias", False))


def write_config(model_config: ModelConfig) -> dict[str, Any]:
    return common_config(model_config) | {
        "attention_bias": model_config.attention_bias,
        "mlp_bias": model_config.ffw_bias,
    }


FAMILY = Family("LlamaForCausalLM", _read_spec, write_config, MODULES)
