"""How a Qwen3.5 is put together, in no file format's words."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tpu_tune.families.common.config_reader import ConfigReader
from tpu_tune.families.common.hf_rope import GLOBAL
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.decoder_layer import LayerConfig
from tpu_tune.model.layers.gated_delta_net import GatedDeltaNet
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.moe import SHARED_EXPERT, Moe
from tpu_tune.moe.experts import Experts

PERIOD = 4
RECURRENT = "linear_attention"
"""In `layer_types`."""


def layers(
    is_recurrent: Iterable[bool], delta_net: GatedDeltaNet, attention: Attention, mlp: Mlp | Moe
) -> tuple[LayerConfig, ...]:
    gated = replace(attention, query_key_norm=True, output_gate=True)
    return tuple(LayerConfig(delta_net if flag else gated, mlp) for flag in is_recurrent)


def mixture(experts: Experts, expert: Mlp, shared_width: int) -> Moe:
    shared = replace(expert, width=shared_width, prefix=SHARED_EXPERT)
    return Moe(
        experts=experts, width=expert.width, activation=expert.activation, shared=shared, gates_shared=True
    )


def with_norms(model: ModelConfig) -> ModelConfig:
    """They store their scales less 1."""
    return replace(model, norm=replace(model.norm, offset=1.0))


def read_is_recurrent(config: ConfigReader, default: Sequence[bool]) -> Sequence[bool]:
    return config.layer_types(default, yes=[RECURRENT], no=[GLOBAL])


def read_delta_net(config: ConfigReader) -> GatedDeltaNet:
    """transformers and KerasHub have the same fields for it."""
    groups, heads = config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32)
    if heads % groups:
        config.refuse("linear_num_key_heads", f"it must divide the {heads} value heads")
    return GatedDeltaNet(
        heads=heads,
        groups=groups,
        key_dim=config.count("linear_key_head_dim", 128),
        value_dim=config.count("linear_value_head_dim", 128),
        taps=config.count("linear_conv_kernel_dim", 4),
    )


def write_mixers(model: ModelConfig) -> dict[str, object]:
    """The fields of `read_is_recurrent` and `read_delta_net`."""
    mixers = [layer.mixer for layer in model.layers]
    fields: dict[str, object] = {
        "layer_types": [RECURRENT if isinstance(mixer, GatedDeltaNet) else GLOBAL for mixer in mixers]
    }
    if net := next((mixer for mixer in mixers if isinstance(mixer, GatedDeltaNet)), None):
        fields |= {"linear_num_key_heads": net.groups, "linear_num_value_heads": net.heads}
        fields |= {"linear_key_head_dim": net.key_dim, "linear_value_head_dim": net.value_dim}
        fields |= {"linear_conv_kernel_dim": net.taps}
    return fields
