"""The dense MLP: `down(activation(gate(x)) · up(x))` as in SwiGLU and GeGLU, or the same without `up`."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from tpu_tune.model.layers.cost import DeviceShare, SublayerCost
from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.layers.scope import LayerScope
from tpu_tune.model.layers.sublayer import Sublayer, SublayerOutput
from tpu_tune.model.lora import NORMS
from tpu_tune.model.weight import Role, Weight
from tpu_tune.ops.activations import ACTIVATIONS, Activation, gated
from tpu_tune.ops.quantized import SCALES
from tpu_tune.ops.tuning import ffw_pieces

GATE, UP, DOWN = "ffw_gating", "ffw_gating_2", "ffw_linear"
"""As KerasHub's Gemma names them."""

_VECTOR_MEMORY_BYTES = 2**25


@dataclass(frozen=True, kw_only=True)
class Mlp(Sublayer):
    width: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    prefix: str = ""
    """How the names of its weights start."""

    LORA_TARGETS: ClassVar = {
        GATE: ("gate_proj", "c_fc", "gate_up_proj", "input_linear"),
        UP: ("up_proj", "gate_up_proj", "input_linear"),
        DOWN: ("down_proj", "c_proj", "output_linear"),
    }

    def weights(self, hidden: int, norm: Norm) -> Iterator[Weight]:
        for kernel in self._kernels(hidden):
            yield kernel
            if self.bias:
                yield kernel.bias()

    def _kernels(self, hidden: int) -> Iterator[Weight]:
        inward, outward = {"hidden": hidden, "ffw": self.width}, {"ffw": self.width, "hidden": hidden}
        for name in (GATE, UP) if self.gated else (GATE,):
            yield Weight.of(f"{self.prefix}{name}/kernel", Role.PROJECTION, ("hidden",), **inward)
        yield Weight.of(f"{self.prefix}{DOWN}/kernel", Role.PROJECTION, ("ffw",), **outward)

    def forward(self, layer: LayerScope, x: jax.Array) -> SublayerOutput:
        execution = layer.execution
        is_cut = execution.target.is_tpu and not layer.cache
        count = ffw_pieces(self.width, execution.mesh.shape["model"]) if is_cut else 1
        return SublayerOutput([self._piece_forward(piece, x) for piece in self._pieces(layer, count)])

    def _piece_forward(self, layer: LayerScope, x: jax.Array) -> jax.Array:
        gate = layer.project(self.prefix + GATE, x, saved_as="ffw")
        if not self.gated:
            return layer.project(self.prefix + DOWN, ACTIVATIONS[self.activation](gate))
        up = layer.project(self.prefix + UP, x, saved_as="ffw")
        return layer.project(self.prefix + DOWN, gated(self.activation, gate, up))

    def _pieces(self, layer: LayerScope, count: int) -> list[LayerScope]:
        """`count` narrower MLPs, whose outputs add up to the whole one's."""
        modules = [self.prefix + name for name in (GATE, UP, DOWN)]
        pieces = [dict(layer.params) for _ in range(count)]
        for weight in layer.weights.values():
            if weight.module not in modules or "ffw" not in weight.dims:
                continue
            for name in (weight.name, weight.name + SCALES, weight.name + NORMS):
                if name not in layer.params:
                    continue
                parts = jnp.split(layer.params[name], count, weight.dims.index("ffw"))
                for piece, part in zip(pieces, parts, strict=True):
                    piece[name] = part
        for piece in pieces[1:]:
            piece.pop(f"{self.prefix}{DOWN}/bias", None)
        return [
            dataclasses.replace(layer, params=piece, offsets={"ffw": index * self.width // count})
            for index, piece in enumerate(pieces)
        ]

    def cost(self, device: DeviceShare, has_post_norm: bool) -> SublayerCost:
        """The factors count the trips to HBM or the copies of an array, as fitted to the compiler."""
        *inputs, down = self._kernels(device.hidden)
        pieces = ffw_pieces(self.width, device.model_axis) if device.tpu.is_tpu else 1
        matmuls = [device.matmul(kernel, "ffw") for kernel in inputs]
        # Without a norm after it, the backward pass does not need the last matmul's result.
        matmuls.append(device.matmul(down, "residual" if has_post_norm else None, terms=pieces))

        array_bytes = device.tokens * device.local(self.width) * device.itemsize
        stays_in_vector_memory = pieces > 1 and array_bytes / pieces <= _VECTOR_MEMORY_BYTES
        trips = 0.35 if stays_in_vector_memory else 1.4
        if device.recompute == "none":
            trips *= 3
        if not device.lora:
            trips *= 1.5
        return SublayerCost(
            matmuls=tuple(matmuls),
            saved_bytes={"ffw": len(inputs) * array_bytes, "others": (6 - len(inputs)) * array_bytes},
            working_bytes=2 * array_bytes,
            streamed_bytes=trips * array_bytes,
            pieces=pieces,
        )
