"""The mixture of experts as a Flax NNX module."""

import functools
from operator import index
from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding

from tpu_tune.errors import UserError
from tpu_tune.moe import standalone
from tpu_tune.moe.experts import Experts
from tpu_tune.moe.routing import nudged_bias
from tpu_tune.sharding.mesh import fitting_spec

try:
    from flax import nnx
except ImportError as error:
    raise UserError(
        f"The Flax module needs flax, and a jax that it supports ({error}). Run: pip install 'flax>=0.12' "
        "'jax[tpu]<0.12.2'"
    ) from None


class FlaxMixtureOfExperts(nnx.Module):
    """A gated feed-forward (..., hidden) -> (..., hidden), in which each token uses `top_k` of `experts`.

    With a `mesh`, its axis `expert` splits the experts, and `model` their width. A call gives the outputs and
    the router's losses, to add to yours. docs/moe.md describes the arguments.
    """

    def __init__(
        self,
        hidden: int,
        experts: int,
        top_k: int,
        width: int,
        *,
        rngs: nnx.Rngs,
        mesh: Mesh | None = None,
        activation: str = "silu",
        scores: Literal["softmax", "sigmoid"] = "softmax",
        renormalize: bool = True,
        shared_width: int = 0,
        balance_weight: float = 0.01,
        z_weight: float = 0.0,
        bias_rate: float = 0.0,
    ) -> None:
        standalone.check(width, shared_width, activation)
        self._experts = Experts(
            index(experts), index(top_k), scores, renormalize, balance_weight, z_weight, bias_rate
        )
        self._activation, self._mesh = activation, mesh
        if mesh:
            self._experts.check_axis(mesh.shape.get("expert", 1))
            if set(mesh.axis_types) != {AxisType.Auto}:
                raise UserError(
                    "The mesh's axes must be of the type Auto. Use jax.sharding.Mesh(devices, names)."
                )
        shapes = standalone.kernel_shapes(self._experts, hidden, width, shared_width)
        self.kernels = nnx.Dict(
            {name: nnx.Param(_initial(name, shape, rngs.params(), mesh)) for name, shape in shapes.items()}
        )
        self.load = nnx.BatchStat(jnp.zeros(experts))
        self.bias = nnx.BatchStat(jnp.zeros(experts))

    def __call__(
        self, x: jax.Array, mask: jax.Array | None = None, *, training: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        kernels = {name: parameter[...] for name, parameter in self.kernels.items()}
        bias = self.bias[...] if self._experts.bias_rate else None
        y, balance = standalone.apply(
            kernels, bias, x, mask, experts=self._experts, activation=self._activation, mesh=self._mesh
        )
        if training:
            self.load[...] = balance.load.astype(jnp.float32)
            self.bias[...] = nudged_bias(self._experts, self.bias[...], balance.load)
        return y, balance.own_penalty(self._experts)


def _initial(name: str, shape: tuple[int, ...], key: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Made in its shards, so that no device ever holds all experts' weights."""
    draw = functools.partial(jax.nn.initializers.truncated_normal(shape[-2] ** -0.5), shape=shape)
    if mesh is None:
        return draw(key)
    wanted: tuple[str | None, ...] = ("model", "fsdp") if name.endswith("_down") else ("fsdp", "model")
    if name == "router":
        wanted = (None, None)
    elif name.startswith("experts_"):
        wanted = ("expert", *wanted)
    spec = fitting_spec(mesh, shape, *(axis if axis in mesh.shape else None for axis in wanted))
    return jax.jit(draw, out_shardings=NamedSharding(mesh, spec))(key)
