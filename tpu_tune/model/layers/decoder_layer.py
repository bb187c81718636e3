"""A decoder layer: a mixer and then an MLP, each between a norm and the residual stream."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from tpu_tune.model.layers.cost import DeviceShare, SublayerCost
from tpu_tune.model.layers.norm import Norm
from tpu_tune.model.layers.scope import LayerScope
from tpu_tune.model.layers.sublayer import Mixer, Sublayer, SublayerOutput
from tpu_tune.model.weight import Weight
from tpu_tune.sharding.mesh import TOKEN_AXES


@dataclass(frozen=True)
class LayerConfig:
    mixer: Mixer
    mlp: Sublayer
    post_norms: tuple[str, ...] = ()
    """Of "attention" (the mixer) and "ffw" (the MLP), those whose output is normalized too."""
    residual_scale: float = 1.0
    """Of what the mixer and the MLP add to the residual stream."""

    def norm_weights(self, hidden: int, norm: Norm) -> Iterator[Weight]:
        for place in ("pre_attention", "pre_ffw", *(f"post_{name}" for name in self.post_norms)):
            yield from norm.weights(f"{place}_norm", hidden=hidden)

    def forward(self, layer: LayerScope, x: jax.Array) -> tuple[jax.Array, SublayerOutput]:
        """The new residual stream (rows, tokens, hidden), and whatever else the mixer and the MLP gave."""
        x = layer.split(x, TOKEN_AXES, None)
        mixed = self.mixer.forward(layer, layer.split(layer.normalize("pre_attention_norm", x), "seq", None))
        x = checkpoint_name(self._added(layer, "attention", x, mixed.terms), "residual")
        fed = self.mlp.forward(layer, layer.split(layer.normalize("pre_ffw_norm", x), "seq", None))
        x = self._added(layer, "ffw", x, fed.terms)
        return layer.split(x, TOKEN_AXES, None), dataclasses.replace(mixed, terms=(), balance=fed.balance)

    def _added(self, layer: LayerScope, branch: str, x: jax.Array, terms: Sequence[jax.Array]) -> jax.Array:
        if branch in self.post_norms:  # The norm's gradient needs its input, which a matmul made.
            total = checkpoint_name(functools.reduce(jnp.add, terms), "residual")
            terms = [layer.normalize(f"post_{branch}_norm", total)]
        for term in terms:
            x += self.residual_scale * term
        return x

    def costs(self, device: DeviceShare) -> tuple[SublayerCost, ...]:
        """Of the mixer, of the MLP, and of the norms and sums around them."""
        whole = device.tokens * device.hidden * device.itemsize
        split = whole / device.model_axis
        branches = (1 + len(self.post_norms)) * split
        around = SublayerCost(
            matmuls=(),
            # The layer's input is always saved, and not counted here.
            saved_bytes={"residual": branches, "others": 8 * whole - branches - split},
            working_bytes=6 * whole,
            streamed_bytes=5 * (whole + split) * device.streaming_passes,
        )
        return (
            self.mixer.cost(device, "attention" in self.post_norms),
            self.mlp.cost(device, "ffw" in self.post_norms),
            around,
        )
