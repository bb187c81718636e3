"""What a mixer keeps from one step of decoding to the next: a KV cache, or any other state."""

from typing import Any, NamedTuple

import jax

from tpu_tune.sharding.mesh import Axes


class CacheArray(NamedTuple):
    """One of a layer's arrays. It starts as zeros."""

    shape: tuple[int, ...]
    dtype: str
    axes: tuple[Axes, ...]
    """The mesh axes that split each dimension, where they divide it."""


class LayerCache(NamedTuple):
    """One layer's view of the stacked arrays, so that a write changes them in place."""

    stacks: dict[str, jax.Array]
    row: jax.Array
    """This layer's place in each stack."""
    slot: Any
    """Where the first of the new tokens stands. It is the same in all rows of the batch."""
    starts: jax.Array
    """(rows,) the slot of each row's first real token. Before it is padding."""

    def read(self, name: str) -> jax.Array:
        return self.stacks[name][self.row]

    def write(self, name: str, values: jax.Array, at: tuple[Any, ...]) -> "LayerCache":
        """`at` is the index of the first of `values` in the layer's array."""
        written = jax.lax.dynamic_update_slice(self.stacks[name], values[None], (self.row, *at))
        return self._replace(stacks=self.stacks | {name: written})
