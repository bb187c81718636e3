"""The activation functions of an MLP, by name, and the soft cap."""

import functools
from collections.abc import Callable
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


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    return cap * jnp.tanh(x / cap) if cap else x
