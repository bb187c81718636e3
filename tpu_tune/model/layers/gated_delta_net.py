"""Gated DeltaNet, as in Qwen3.5: the gated delta rule, with a norm for each head and then a gate."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp

from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.layers.recurrent import NORM, OUTPUT, Recurrent
from tpu_tune.model.layers.scope import LayerScope
from tpu_tune.model.layers.sublayer import SublayerOutput
from tpu_tune.model.weight import Role, Weight
from tpu_tune.ops import delta_rule

_INPUT, _GATE = "recurrent/recurrent_input", "recurrent/recurrent_gate"
_STRENGTH, _STEP = "recurrent/recurrent_strength", "recurrent/recurrent_step"


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Recurrent):
    LORA_TARGETS: ClassVar = {
        "recurrent_input": ("in_proj_qkv",),
        "recurrent_gate": ("in_proj_z",),
        "recurrent_strength": ("in_proj_b",),
        "recurrent_step": ("in_proj_a",),
        "recurrent_output": ("out_proj",),
    }
    SOLVES: ClassVar = True
    _chunked = staticmethod(delta_rule.chunked)

    def weights(self, hidden: int, norm: Norm) -> Iterator[Weight]:
        yield from self._kernels(hidden)
        yield from self._shared_weights()
        yield from norm.weights(NORM, value_dim=self.value_dim)

    def _kernels(self, hidden: int) -> list[Weight]:
        def kernel(module: str, width: int) -> Weight:
            return Weight.of(f"{module}/kernel", Role.PROJECTION, ("hidden",), hidden=hidden, channels=width)

        # These two are tiny, and an error in them is carried in the state.
        per_head = (
            replace(kernel(module, self.heads), is_quantizable=False) for module in (_STRENGTH, _STEP)
        )
        wide = kernel(_INPUT, self._channels), kernel(_GATE, self._value_channels)
        return [*wide, *per_head, self._output_kernel(hidden)]

    def forward(self, layer: LayerScope, x: jax.Array) -> SublayerOutput:
        inputs, gate, strength, step = (
            layer.project(module, x, saved_as="qkv") for module in (_INPUT, _GATE, _STRENGTH, _STEP)
        )
        of_keys, of_values = (self.groups, self.key_dim), (self.heads, self.value_dim)
        (queries, keys, values), cache = self._convolved(layer, inputs, of_keys, of_keys, of_values)
        queries, keys = _with_length(queries, self.key_dim**-0.5), _with_length(keys, 1.0)
        strengths = jax.nn.sigmoid(strength.astype(jnp.float32))
        y, cache = self._recur(layer, cache, (queries, keys, values), self._steps(layer, step), strengths)
        y = replace(layer.norm, offset=0.0)(layer.params, NORM, y)  # Unlike the model's other norms.
        return SublayerOutput([layer.project(OUTPUT, y.reshape(gate.shape) * jax.nn.silu(gate))], cache=cache)


def _with_length(x: jax.Array, length: float) -> jax.Array:
    y = x.astype(jnp.float32)
    return (y * (length * jax.lax.rsqrt(jnp.sum(y * y, axis=-1, keepdims=True) + 1e-6))).astype(x.dtype)
