"""The activation functions of an MLP, by name, and the soft cap."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's gate: g · sigmoid(alpha · g) · (u + 1), with g at most `limit`, and u within ±`limit`."""

    alpha: float
    limit: float


def gated(activation: str | ClampedSwiglu, gate: jax.Array, up: jax.Array) -> jax.Array:
    if isinstance(activation, str):
        return ACTIVATIONS[activation](gate) * up
    gate, up = jnp.minimum(gate, activation.limit), jnp.clip(up, -activation.limit, activation.limit)
    return gate * jax.nn.sigmoid(activation.alpha * gate) * (up + 1)


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    return cap * jnp.tanh(x / cap) if cap else x
