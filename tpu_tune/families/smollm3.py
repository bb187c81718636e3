"""SmolLM3: Llama's form, without rotary positions in every fourth layer (NoPE)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tpu_tune.families.common import hf, hf_rope
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family
from tpu_tune.families.common.layers import all_but_last_of
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mlp import Mlp

_PERIOD = 4


def _read_hf(config: ConfigReader) -> ModelConfig:
    config.allow("max_window_layers")  # Published, and read by nothing.
    rope = hf_rope.read(config, theta=2e6)
    attention = hf.with_biases(config, hf.read_attention(config, rope, kv_heads=4))
    mlp = replace(hf.read_mlp(config), bias=config.switch("mlp_bias", False))
    rotates = _read_rotates(config, hf.read_depth(config))
    window, uses_window = config.optional_count("sliding_window"), config.switch("use_sliding_window", False)
    is_local = hf.read_is_local(config, [uses_window and not flag for flag in rotates])
    layers = [
        LayerConfig(replace(attention, rope=rope if rotary else None, window=window if local else None), mlp)
        for rotary, local in zip(rotates, is_local, strict=True)
    ]
    return hf.read_model(config, layers, max_positions=32_768, tied_head=True)


def _read_rotates(config: ConfigReader, depth: int) -> Sequence[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that rotates."""
    period, flags = config.count("no_rope_layer_interval", _PERIOD), config.get("no_rope_layers")
    if flags is None:
        return all_but_last_of(period, depth)
    if not isinstance(flags, list) or len(flags) < depth or any(flag not in (0, 1) for flag in flags):
        config.refuse("no_rope_layers", f"it must have 0 or 1 for each of {depth} layers")
    return [bool(flag) for flag in flags[:depth]]


def _write_layers(model: ModelConfig) -> dict[str, Any]:
    flags = [int(bool(attention.rope)) for attention in model.attentions]
    return hf.write_depth_and_types(model) | {"no_rope_layers": flags}


_HF = hf.HfFamily(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    read_config=_read_hf,
    write_layers=_write_layers,
    modules=hf.MODULES,
)

# Published models

_ROTARY = Attention(heads=16, kv_heads=4, head_dim=128)
_3B_LAYERS = tuple(
    LayerConfig(_ROTARY if rotates else replace(_ROTARY, rope=None), Mlp(width=11_008))
    for rotates in all_but_last_of(_PERIOD, 36)
)
_3B = ModelConfig(vocab=128_256, hidden=2048, max_positions=65_536, layers=_3B_LAYERS)

FAMILY = Family(hf=(_HF,), known_sizes={r"huggingfacetb/smollm3-3b(-base)?": _3B})
