"""Mamba-2's mixer, as in Granite 4: the state space model, with a gate and then a norm for each group."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.layers.recurrent import NORM, OUTPUT, Recurrent
from tpu_tune.model.layers.scope import LayerScope
from tpu_tune.model.layers.sublayer import SublayerOutput
from tpu_tune.model.weight import Role, Weight
from tpu_tune.ops import mamba2

_INPUT, _SKIP = "recurrent/recurrent_input", "recurrent/skip"


@dataclass(frozen=True, kw_only=True)
class Mamba(Recurrent):
    projection_bias: bool = False
    step_limits: tuple[float, float] = (0.0, math.inf)

    LORA_TARGETS: ClassVar = {"recurrent_input": ("in_proj",), "recurrent_output": ("out_proj",)}
    SOLVES: ClassVar = False
    _chunked = staticmethod(mamba2.chunked)

    def weights(self, hidden: int, norm: Norm) -> Iterator[Weight]:
        for kernel in self._kernels(hidden):
            yield kernel
            if self.projection_bias:
                yield kernel.bias()
        yield from self._shared_weights()
        yield Weight.of(_SKIP, Role.SCALE, heads=self.heads)
        yield from norm.weights(NORM, channels=self._value_channels)

    def _kernels(self, hidden: int) -> list[Weight]:
        """The first gives the gate, the convolution's inputs, and the steps."""
        sizes = {"hidden": hidden, "channels": self._value_channels + self._channels + self.heads}
        return [
            Weight.of(f"{_INPUT}/kernel", Role.PROJECTION, ("hidden",), **sizes),
            self._output_kernel(hidden),
        ]

    def forward(self, layer: LayerScope, x: jax.Array) -> SublayerOutput:
        ends = [self._value_channels, self._value_channels + self._channels]
        gate, inputs, step = jnp.split(layer.project(_INPUT, x, saved_as="qkv"), ends, axis=-1)
        of_keys, of_values = (self.groups, self.key_dim), (self.heads, self.value_dim)
        (values, keys, queries), cache = self._convolved(layer, inputs, of_values, of_keys, of_keys)
        steps = jnp.clip(self._steps(layer, step), *self.step_limits)
        y, cache = self._recur(layer, cache, (queries, keys, values), steps, steps)
        y = y + values * layer.params[_SKIP][:, None].astype(jnp.float32)
        by_group = (y.reshape(gate.shape) * jax.nn.silu(gate)).reshape(*x.shape[:2], self.groups, -1)
        y = layer.norm.unweighted(by_group).reshape(gate.shape) * layer.norm.scale(layer.params, NORM)
        return SublayerOutput([layer.project(OUTPUT, y.astype(x.dtype))], cache=cache)
