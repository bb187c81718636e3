"""What the Keras layer and the Flax module share: their variables, and the call."""

from collections.abc import Mapping

import jax
from jax.sharding import Mesh

from tpu_tune.errors import UserError, suggest
from tpu_tune.moe.experts import Experts
from tpu_tune.moe.layer import ExpertWeights, MoeWeights, mixture
from tpu_tune.moe.routing import RouterStats
from tpu_tune.ops.activations import ACTIVATIONS
from tpu_tune.sharding.target import Target


def check(width: int, shared_width: int, activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise UserError(f"Unknown activation {activation!r}. {suggest(activation, ACTIVATIONS)}")
    if width < 1 or shared_width < 0:
        raise UserError("An expert's width must be at least 1, and shared_width at least 0.")


def kernel_shapes(experts: Experts, hidden: int, width: int, shared_width: int) -> dict[str, tuple[int, ...]]:
    """By the names that layouts/moe.yaml matches."""
    shapes: dict[str, tuple[int, ...]] = {"router": (hidden, experts.count)}
    for prefix, front, size in (("experts", (experts.count,), width), ("shared", (), shared_width)):
        if size:
            shapes |= {
                f"{prefix}_gate": (*front, hidden, size),
                f"{prefix}_up": (*front, hidden, size),
                f"{prefix}_down": (*front, size, hidden),
            }
    return shapes


@jax.jit(static_argnames=("experts", "activation", "mesh"))
def apply(
    kernels: Mapping[str, jax.Array],
    bias: jax.Array | None,
    x: jax.Array,
    mask: jax.Array | None,
    *,
    experts: Experts,
    activation: str,
    mesh: Mesh | None,
) -> tuple[jax.Array, RouterStats]:
    gate, up, down = (ExpertWeights(kernels[f"experts_{name}"]) for name in ("gate", "up", "down"))
    shared = None
    if "shared_up" in kernels:
        shared = (kernels["shared_gate"], kernels["shared_up"], kernels["shared_down"])
    return mixture(
        experts,
        MoeWeights(kernels["router"], gate, up, down, bias, shared=shared),
        x,
        mask,
        activation=activation,
        mesh=mesh,
        target=Target.of_mesh(mesh),
    )
