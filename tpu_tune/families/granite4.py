"""Granite 4: Granite's form with a fused MLP, which any experts run beside. In the H models, most layers
have Mamba-2 for a mixer. Attention has rotary positions only if the config asks for them.
"""

import math
from dataclasses import replace
from typing import Any

from tpu_tune.families import granite, granite_moe
from tpu_tune.families.common import hf
from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.family import Family
from tpu_tune.families.common.layers import as_experts
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.mamba import Mamba
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.moe import Moe

_ATTENTION, _MAMBA = ("attention", "full_attention"), ("mamba", "linear_attention")
"""In `layer_types`, before and since transformers 5."""


def _read_hf(config: ConfigReader) -> ModelConfig:
    config.allow("mamba_chunk_size|init_method|time_step_(min|max|floor)")  # For speed, or for new weights.
    config.require("normalization_function", "rmsnorm")
    config.require("position_embedding_type", None, "nope", "rope")
    model = granite.read_hf_model(
        config, _read_mlp(config), rotates=config.get("position_embedding_type") == "rope"
    )
    is_mamba = config.layer_types([True] * len(model.layers), yes=_MAMBA, no=_ATTENTION)
    if not any(is_mamba):
        config.allow("mamba_.*|time_step_limit")
        return model
    mamba = replace(model.layers[0], mixer=_read_mamba(config))
    return replace(model, layers=tuple(mamba if flag else model.layers[0] for flag in is_mamba))


def _read_mamba(config: ConfigReader) -> Mamba:
    width = config.count("mamba_expand", 2) * config.count("hidden_size")
    heads, groups = config.count("mamba_n_heads", 128), config.count("mamba_n_groups", 1)
    if width % heads:
        config.refuse("mamba_n_heads", f"it must divide mamba_expand times hidden_size, which is {width}")
    if heads % groups:
        config.refuse("mamba_n_groups", f"it must divide the {heads} heads")
    config.require("mamba_d_head", "auto", width // heads)
    return Mamba(
        heads=heads,
        groups=groups,
        key_dim=config.count("mamba_d_state", 256),
        value_dim=width // heads,
        taps=config.count("mamba_d_conv", 4),
        activation=config.activation("hidden_act", "silu"),
        convolution_bias=config.switch("mamba_conv_bias", True),
        projection_bias=config.switch("mamba_proj_bias", False),
        step_limits=_read_step_limits(config),
    )


def _read_step_limits(config: ConfigReader) -> tuple[float, float]:
    limits = config.get("time_step_limit") or [0, math.inf]
    low, high = limits if isinstance(limits, list) and len(limits) == 2 else (None, None)
    if high == {"__float__": "Infinity"}:  # As transformers 5 writes that.
        high = math.inf
    if not (isinstance(low, int | float) and isinstance(high, int | float) and 0 <= low <= high):
        config.refuse("time_step_limit", "it must be the lowest and the highest step")
    return float(low), float(high)


def _read_mlp(config: ConfigReader) -> Mlp | Moe:
    expert = hf.read_mlp(config)
    dense = replace(expert, width=config.count("shared_intermediate_size", 1024))
    if not config.count_or_zero("num_local_experts", 8):
        config.allow("num_experts_per_tok|router_aux_loss_coef")
        return dense
    return replace(as_experts(expert, hf.read_experts(config, count=8, top_k=2)), shared=dense)


def _write_layers(model: ModelConfig) -> dict[str, Any]:
    types = [(_MAMBA if isinstance(layer.mixer, Mamba) else _ATTENTION)[0] for layer in model.layers]
    return hf.write_depth(model) | {"layer_types": types}


_HF = hf.HfFamily(
    model_type="granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    read_config=_read_hf,
    write_layers=_write_layers,
    modules={
        **granite_moe.HF.modules,
        **dict.fromkeys(("ffw_gating", "ffw_gating_2"), "model.layers.{}.shared_mlp.input_linear"),
        "ffw_linear": "model.layers.{}.shared_mlp.output_linear",
        "recurrent/recurrent_input": "model.layers.{}.mamba.in_proj",
        "recurrent/recurrent_output": "model.layers.{}.mamba.out_proj",
        "recurrent/convolution": "model.layers.{}.mamba.conv1d",
        "recurrent/norm": "model.layers.{}.mamba.norm",
    },
    tensors={
        "recurrent/log_rates": "model.layers.{}.mamba.A_log",
        "recurrent/step_bias": "model.layers.{}.mamba.dt_bias",
        "recurrent/skip": "model.layers.{}.mamba.D",
    },
    experts_module=granite_moe.HF.experts_module,
)

# Published models

_MICRO_LAYER = LayerConfig(Attention(heads=40, kv_heads=8, head_dim=64), Mlp(width=8192))
_MICRO = ModelConfig(vocab=100_352, hidden=2560, max_positions=131_072, layers=(_MICRO_LAYER,) * 40)

FAMILY = Family(hf=(_HF,), known_sizes={r"ibm-granite/granite-4\.0-micro(-base)?": _MICRO})
