"""GPTBigCode, as in Granite Code 20B and 34B: learned positions, LayerNorm, no gate, and one kv head."""

from dataclasses import replace

from tpu_tune.families.common import hf
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.weight_table import EMBEDDINGS, FINAL_NORM, HEAD, POSITIONS
from tpu_tune.ops.activations import Activation


def _attention(*, heads: int, kv_heads: int, head_dim: int) -> Attention:
    return Attention(
        heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=None, qkv_bias=True, output_bias=True
    )


def _mlp(width: int, activation: Activation) -> Mlp:
    return Mlp(width=width, activation=activation, gated=False, bias=True)


# Hugging Face


def _read_hf(config: ConfigReader) -> ModelConfig:
    # Our softmax is always float32. The others are for classifiers, and for BigCode's own inference code.
    config.allow(r".*softmax_in_fp32|summary_.*|inference_runner|validate_runner_input|pad_key_length")
    config.allow(r"pre_allocate_kv_cache|max_batch_size|num_key_value_heads")
    hidden, heads = config.count("n_embd"), config.count("n_head")
    if hidden % heads:
        config.refuse("n_head", f"it must divide n_embd, which is {hidden}")
    kv_heads = 1 if config.switch("multi_query", True) else heads
    attention = _attention(heads=heads, kv_heads=kv_heads, head_dim=hidden // heads)
    if not config.switch("scale_attn_weights", True):
        attention = replace(attention, scale=1.0)
    mlp = _mlp(
        config.count("n_inner", 4 * hidden), config.activation("activation_function", "gelu_pytorch_tanh")
    )
    return ModelConfig(
        vocab=config.count("vocab_size"),
        hidden=hidden,
        max_positions=config.count("n_positions", 1024),
        layers=(LayerConfig(attention, mlp),) * config.count("n_layer"),
        norm=Norm(config.number("layer_norm_epsilon", 1e-5), layer_norm=True),
        learned_positions=True,
        tied_head=config.switch("tie_word_embeddings", True),
    )


_HF = hf.HfFamily(
    model_type="gpt_bigcode",
    architecture="GPTBigCodeForCausalLM",
    read_config=_read_hf,
    write_layers=lambda model: {"n_layer": len(model.layers)},
    modules={
        EMBEDDINGS: "transformer.wte",
        HEAD: "lm_head",
        POSITIONS: "transformer.wpe",
        "pre_attention_norm": "transformer.h.{}.ln_1",
        "attention/query": "transformer.h.{}.attn.c_attn",
        "attention/key": "transformer.h.{}.attn.c_attn",
        "attention/value": "transformer.h.{}.attn.c_attn",
        "attention/attention_output": "transformer.h.{}.attn.c_proj",
        "pre_ffw_norm": "transformer.h.{}.ln_2",
        "ffw_gating": "transformer.h.{}.mlp.c_fc",
        "ffw_linear": "transformer.h.{}.mlp.c_proj",
        FINAL_NORM: "transformer.ln_f",
    },
    joining="heads",
)

# Published models

_GRANITE_34B = ModelConfig(
    vocab=49_152,
    hidden=6144,
    max_positions=8192,
    layers=(LayerConfig(_attention(heads=48, kv_heads=1, head_dim=128), _mlp(24_576, "gelu_tanh")),) * 88,
    norm=Norm(layer_norm=True),
    learned_positions=True,
)

FAMILY = Family(hf=(_HF,), known_sizes={r"ibm-granite/granite-34b-code-(base|instruct)(-8k)?": _GRANITE_34B})
