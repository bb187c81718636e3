"""Olmo 3: norms after the branches and none before, one norm over all heads' queries or keys, and a sliding
window in three layers of four."""

from collections.abc import Iterable
from dataclasses import replace

from tpu_tune.families.common import hf, hf_rope
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family
from tpu_tune.families.common.layers import all_but_last_of, local_and_global
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp

_PERIOD, _WINDOW = 4, 4096


def _layers(attentions: Iterable[Attention], mlp: Mlp) -> tuple[LayerConfig, ...]:
    normed = (replace(attention, query_key_norm=True, norm_spans_heads=True) for attention in attentions)
    return tuple(LayerConfig(each, mlp, post_norms=("attention", "ffw"), pre_norms=()) for each in normed)


def _read_hf(config: ConfigReader) -> ModelConfig:
    theta = config.number("rope_theta", 500_000.0)
    local_rope, global_rope = hf_rope.read_local_and_global(config, theta, theta)
    attentions = local_and_global(
        hf.with_biases(config, hf.read_attention(config, global_rope)),
        hf.read_is_local(config, all_but_last_of(_PERIOD, hf.read_depth(config))),
        config.optional_count("sliding_window", _WINDOW),
        local_rope,
    )
    hf_rope.check_fit(config, local_rope, attentions[0].head_dim)
    return hf.read_model(
        config, _layers(attentions, hf.read_mlp(config)), max_positions=2048, norm_epsilon=1e-5
    )


_HF = hf.HfFamily(
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    read_config=_read_hf,
    write_layers=hf.write_depth_and_types,
    modules={
        **hf.MODULES,
        "post_attention_norm": "model.layers.{}.post_attention_layernorm",
        "post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
    },
)

# Published models


def _sized(*, layers: int, hidden: int, kv_heads: int, width: int) -> ModelConfig:
    attention = Attention(heads=hidden // 128, kv_heads=kv_heads, head_dim=128)
    every = _layers(local_and_global(attention, all_but_last_of(_PERIOD, layers), _WINDOW), Mlp(width=width))
    return ModelConfig(vocab=100_278, hidden=hidden, max_positions=65_536, layers=every, tied_head=False)


_7B = _sized(layers=32, hidden=4096, kv_heads=32, width=11_008)
_32B = _sized(layers=64, hidden=5120, kv_heads=8, width=27_648)

FAMILY = Family(
    hf=(_HF,),
    known_sizes={
        r"allenai/olmo-3-(1025-7b|7b-(instruct|think))": _7B,
        r"allenai/olmo-3(-1125-32b|-32b-think|\.1-32b-(instruct|think))": _32B,
    },
)
