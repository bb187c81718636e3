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
from tpu_tune.model.layers.per_layer_input import PerLayerInput
from tpu_tune.model.layers.scope import LayerScope
from tpu_tune.model.layers.sublayer import Mixer, Sublayer, SublayerOutput
from tpu_tune.model.weight import Role, Weight
from tpu_tune.sharding.mesh import TOKEN_AXES

_SCALAR = "layer_scalar"


@dataclass(frozen=True)
class LayerConfig:
    """Its branches are "attention" (the mixer), "ffw" (the MLP), and any "per_layer_input"."""

    mixer: Mixer
    mlp: Sublayer
    post_norms: tuple[str, ...] = ()
    """The branches whose output is normalized."""
    residual_scale: float = 1.0
    """Of what the branches add to the residual stream."""
    pre_norms: tuple[str, ...] = ("attention", "ffw")
    """The branches whose input is normalized."""
    per_layer_input: PerLayerInput | None = None
    has_scalar: bool = False
    """Whether a stored constant multiplies the residual stream at the layer's end."""

    @property
    def branches(self) -> dict[str, Sublayer]:
        third = {"per_layer_input": self.per_layer_input} if self.per_layer_input else {}
        return {"attention": self.mixer, "ffw": self.mlp, **third}

    def own_weights(self, hidden: int, norm: Norm) -> Iterator[Weight]:
        """Those outside its branches."""
        for place, branches in (("pre", self.pre_norms), ("post", self.post_norms)):
            for branch in branches:
                yield from norm.weights(f"{place}_{branch}_norm", hidden=hidden)
        if self.has_scalar:
            yield Weight.of(f"{_SCALAR}/scale", Role.CONSTANT, scalar=1)

    def forward(self, layer: LayerScope, x: jax.Array) -> tuple[jax.Array, SublayerOutput]:
        """The new residual stream (rows, tokens, hidden), and whatever else the mixer and the MLP gave."""
        x = layer.split(x, TOKEN_AXES, None)
        mixed = self.mixer.forward(layer, self._input(layer, "attention", x))
        x = checkpoint_name(self._added(layer, "attention", x, mixed.terms), "residual")
        fed = self.mlp.forward(layer, self._input(layer, "ffw", x))
        x = self._added(layer, "ffw", x, fed.terms)
        if self.per_layer_input:
            own = self.per_layer_input.forward(layer, self._input(layer, "per_layer_input", x))
            x = self._added(layer, "per_layer_input", x, own.terms)
        if self.has_scalar:
            x = (x * jax.lax.stop_gradient(layer.params[f"{_SCALAR}/scale"])).astype(x.dtype)
        return layer.split(x, TOKEN_AXES, None), dataclasses.replace(mixed, terms=(), balance=fed.balance)

    def _input(self, layer: LayerScope, branch: str, x: jax.Array) -> jax.Array:
        x = layer.normalize(f"pre_{branch}_norm", x) if branch in self.pre_norms else x
        return layer.split(x, "seq", None)

    def _added(self, layer: LayerScope, branch: str, x: jax.Array, terms: Sequence[jax.Array]) -> jax.Array:
        if branch in self.post_norms:  # The norm's gradient needs its input, which a matmul made.
            total = checkpoint_name(functools.reduce(jnp.add, terms), "residual")
            terms = [layer.normalize(f"post_{branch}_norm", total)]
        for term in terms:
            x += self.residual_scale * term
        return x

    def costs(self, device: DeviceShare) -> tuple[SublayerCost, ...]:
        """Of its branches, and of the norms and sums around them."""
        whole = device.tokens * device.hidden * device.itemsize
        split = whole / device.model_axis
        saved, count = (1 + len(self.post_norms)) * split, len(self.branches)
        around = SublayerCost(
            matmuls=(),
            # The layer's input is always saved, and not counted here.
            saved_bytes={"residual": saved, "others": 4 * count * whole - saved - split},
            working_bytes=6 * whole,
            streamed_bytes=2.5 * count * (whole + split) * device.streaming_passes,
        )
        inside = (
            part.cost(device, branch in self.post_norms)
            for branch, sublayer in self.branches.items()
            for part in sublayer.parts()
        )
        return (*inside, around)
