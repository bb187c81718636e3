"""Helps to compose a model's layers, and to find in them the values that a config states once for all.

A writer takes one attention and one MLP for the whole model. If the other layers differ in a way that the
config cannot say, reading it back shows that.
"""

from collections.abc import Iterable
from dataclasses import replace

from tpu_tune.model.config import ModelConfig
from tpu_tune.model.layers.attention import Attention
from tpu_tune.model.layers.mlp import Mlp
from tpu_tune.model.layers.moe import Moe
from tpu_tune.model.layers.rope import Rope, RopeScaling
from tpu_tune.moe.experts import Experts

_NO_ATTENTION = Attention(heads=1, kv_heads=1, head_dim=2)
"""A placeholder, for a model whose layers are all recurrent."""


def linear_rope(theta: float, factor: float) -> Rope:
    return Rope(theta, RopeScaling(factor) if factor != 1 else None)


def linear_factor(rope: Rope) -> float:
    return rope.scaling.factor if isinstance(rope.scaling, RopeScaling) else 1.0


def all_but_last_of(period: int, layers: int) -> list[bool]:
    """For each layer, whether it is not the last of its period: as a rule, whether it is local."""
    return [(number + 1) % period != 0 for number in range(layers)]


def local_and_global(
    attention: Attention, is_local: Iterable[bool], window: int | None, local_rope: Rope | None = None
) -> list[Attention]:
    """Each layer's attention. Without a window all layers are global."""
    local = replace(attention, window=window, rope=local_rope or attention.rope) if window else attention
    return [local if flag else attention for flag in is_local]


def attention_of(model: ModelConfig) -> Attention:
    """That of a global layer, if the model has one."""
    every = model.attentions or [_NO_ATTENTION]
    return next((attention for attention in every if not attention.window), every[0])


def local_attention_of(model: ModelConfig) -> Attention:
    """That of a layer with a sliding window, if the model has one."""
    every = model.attentions or [_NO_ATTENTION]
    return next((attention for attention in every if attention.window), every[0])


def window_of(model: ModelConfig) -> int | None:
    return local_attention_of(model).window


def rope_of(model: ModelConfig) -> Rope:
    """That of the global layers. A model without rotary positions gets a placeholder."""
    return attention_of(model).rope or Rope()


def local_rope_of(model: ModelConfig) -> Rope:
    return local_attention_of(model).rope or Rope()


def mlp_of(model: ModelConfig) -> Mlp:
    """That of a dense layer, or else one of the experts."""
    for layer in model.layers:
        if isinstance(layer.mlp, Mlp):
            return layer.mlp
    assert model.moe
    return Mlp(width=model.moe.width, activation=model.moe.activation)


def moe_of(model: ModelConfig) -> Moe:
    """A dense model gets a placeholder."""
    return model.moe or as_experts(mlp_of(model), Experts(2, 1))


def as_experts(mlp: Mlp, experts: Experts) -> Moe:
    """A mixture in which each expert is like `mlp`."""
    return Moe(experts=experts, width=mlp.width, activation=mlp.activation)
