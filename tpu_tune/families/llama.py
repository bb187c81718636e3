"""Llama 1 to 3, and models in its form such as SmolLM2."""

from typing import Any

from tpu_tune.families.config import Config
from tpu_tune.families.family import Family
from tpu_tune.model.spec import Spec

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
) -> dict[str, Any]:
    """The spec's fields that other families spell as Llama does. The keywords are a family's defaults."""
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", kv_heads or heads)
    head_dim = config.count("head_dim", head_dim or hidden // heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    if head_dim % 2:
        config.refuse("head_dim", "rotary positions need an even head size")
    return {
        "vocab": config.count("vocab_size"),
        "layers": config.count("num_hidden_layers"),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "ffw": config.count("intermediate_size"),
        "max_positions": config.count("max_position_embeddings", max_positions),
        "norm_epsilon": config.number("rms_norm_eps", norm_epsilon),
        **config.rope(rope_theta),
    }


def _read_spec(config: Config) -> Spec:
    return Spec(
        **common_fields(config, max_positions=2048),
        activation=config.activation("hidden_act", "silu"),
        tied_head=config.switch("tie_word_embeddings", False),
        attention_bias=config.switch("attention_bias", False),
        ffw_bias=config.switch("mlp_bias", False),
    )


FAMILY = Family(_read_spec, MODULES)
