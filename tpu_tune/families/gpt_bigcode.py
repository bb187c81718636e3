"""GPTBigCode, as in Granite Code 20B and 34B: learned positions, LayerNorm, no gate, and one kv head."""

from typing import Any

from tpu_tune.families.config import Config
from tpu_tune.families.family import Family
from tpu_tune.model.config import ModelConfig

_MODULES = {
    "token_embedding/embeddings": "transformer.wte",
    "token_embedding/reverse_embeddings": "lm_head",
    "position_embedding": "transformer.wpe",
    "decoder_block/pre_attention_norm": "transformer.h.{}.ln_1",
    "decoder_block/attention/query": "transformer.h.{}.attn.c_attn",
    "decoder_block/attention/key": "transformer.h.{}.attn.c_attn",
    "decoder_block/attention/value": "transformer.h.{}.attn.c_attn",
    "decoder_block/attention/attention_output": "transformer.h.{}.attn.c_proj",
    "decoder_block/pre_ffw_norm": "transformer.h.{}.ln_2",
    "decoder_block/ffw_gating": "transformer.h.{}.mlp.c_fc",
    "decoder_block/ffw_linear": "transformer.h.{}.mlp.c_proj",
    "final_normalization": "transformer.ln_f",
}

FORM: dict[str, Any] = {
    "layer_norm": True,
    "attention_bias": True,
    "output_bias": True,
    "ffw_bias": True,
    "rope": None,
    "gated": False,
}


def _read_spec(config: Config) -> ModelConfig:
    # Our softmax is always float32. The others are for classifiers, and for BigCode's own inference code.
    config.allow(r".*softmax_in_fp32|summary_.*|inference_runner|validate_runner_input|pad_key_length")
    config.allow(r"pre_allocate_kv_cache|max_batch_size|num_key_value_heads")
    hidden, heads = config.count("n_embd"), config.count("n_head")
    if hidden % heads:
        config.refuse("n_head", f"it must divide n_embd, which is {hidden}")
    return ModelConfig(
        vocab=config.count("vocab_size"),
        layers=config.count("n_layer"),
        hidden=hidden,
        heads=heads,
        kv_heads=1 if config.switch("multi_query", True) else heads,
        head_dim=hidden // heads,
        ffw=config.count("n_inner", 4 * hidden),
        max_positions=config.count("n_positions", 1024),
        activation=config.activation("activation_function", "gelu_pytorch_tanh"),
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        attention_scale=None if config.switch("scale_attn_weights", True) else 1.0,
        tied_head=config.switch("tie_word_embeddings", True),
        **FORM,
    )


def _write_config(model_config: ModelConfig) -> dict[str, Any]:
    return {
        "vocab_size": model_config.vocab,
        "n_layer": model_config.layers,
        "n_embd": model_config.hidden,
        "n_head": model_config.heads,
        "multi_query": model_config.kv_heads == 1,
        "n_inner": model_config.ffw,
        "n_positions": model_config.max_positions,
        "activation_function": model_config.activation.replace("gelu_tanh", "gelu_pytorch_tanh"),
        "layer_norm_epsilon": model_config.norm_epsilon,
        "scale_attn_weights": model_config.attention_scale is None,
        "tie_word_embeddings": model_config.tied_head,
    }


FAMILY = Family("GPTBigCodeForCausalLM", _read_spec, _write_config, _MODULES)
