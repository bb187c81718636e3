"""Per-layer embeddings, as in Gemma 4's E2B and E4B: each layer gets a small vector of its own for a token.

That vector is made before the layers run, from a large table and from the token's ordinary embedding. After
its MLP, a layer gates it with the residual stream and adds the result.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from tpu_tune.model.layers.cost import DeviceShare, SublayerCost
from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.layers.scope import LayerScope
from tpu_tune.model.layers.sublayer import Sublayer, SublayerOutput
from tpu_tune.model.weight import Params, Role, Weight
from tpu_tune.ops.activations import Activation, gated

GROUP = "per_layer_embedding"
"""How the paths start of the weights that make the vectors. They are outside the layers."""
TABLE, PROJECTION, NORM = f"{GROUP}/embeddings", f"{GROUP}/projection/kernel", f"{GROUP}/norm"
VECTOR = "per_layer_vector"
"""In a layer's params: its own (rows, tokens, width)."""

_GATE, _OUTPUT = "per_layer_gate", "per_layer_output"


@dataclass(frozen=True, kw_only=True)
class PerLayerInput(Sublayer):
    width: int
    vocab: int
    activation: Activation = "gelu_tanh"

    LORA_TARGETS: ClassVar = {_GATE: ("per_layer_input_gate",), _OUTPUT: ("per_layer_projection",)}

    def model_weights(self, layers: int, hidden: int, norm: Norm) -> Iterator[Weight]:
        """Those that make the vectors of all `layers`, which lie side by side."""
        joined = layers * self.width
        yield Weight.of(TABLE, Role.EMBEDDING, ("per_layer",), vocab=self.vocab, per_layer=joined)
        yield Weight.of(PROJECTION, Role.MATRIX, ("hidden",), hidden=hidden, per_layer=joined)
        yield from norm.weights(NORM, per_layer=self.width)

    def vectors(self, params: Params, norm: Norm, looked_up: jax.Array, embedded: jax.Array) -> jax.Array:
        """(layers, rows, tokens, width), from the tokens' rows of `TABLE` and their ordinary embeddings."""
        rows, tokens, hidden = embedded.shape
        projected = embedded @ params[PROJECTION].astype(embedded.dtype) * hidden**-0.5
        projected, looked_up = (x.reshape(rows, tokens, -1, self.width) for x in (projected, looked_up))
        return jnp.moveaxis((norm(params, NORM, projected) + looked_up * self.width**0.5) * 0.5**0.5, 2, 0)

    def weights(self, hidden: int, norm: Norm) -> list[Weight]:
        return [
            Weight.of(f"{_GATE}/kernel", Role.PROJECTION, ("hidden",), hidden=hidden, vector=self.width),
            Weight.of(f"{_OUTPUT}/kernel", Role.PROJECTION, ("vector",), vector=self.width, hidden=hidden),
        ]

    def forward(self, layer: LayerScope, x: jax.Array) -> SublayerOutput:
        gate = layer.project(_GATE, x, saved_as="ffw")
        return SublayerOutput([layer.project(_OUTPUT, gated(self.activation, gate, layer.params[VECTOR]))])

    def cost(self, device: DeviceShare, has_post_norm: bool) -> SublayerCost:
        gate, output = self.weights(device.hidden, Norm())
        vector_bytes = device.tokens * self.width * device.itemsize
        return SublayerCost(
            matmuls=(device.matmul(gate, "ffw"), device.matmul(output, "residual")),
            saved_bytes={"ffw": vector_bytes, "others": 2 * vector_bytes},
            streamed_bytes=8 * vector_bytes,
            input_bytes=3 * vector_bytes,  # With their gradient, and the input of their norm.
        )
