"""Where the tokens of a batch's rows stand, and which may attend to which."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class SequenceLayout(NamedTuple):
    """Two int32 arrays of shape (rows, tokens). A row holds several examples when it is packed."""

    positions: jax.Array
    """Counts from 0 in each example."""
    segments: jax.Array
    """Numbers a row's examples from 1. Padding is 0, and attends to itself so that no softmax is empty."""

    @property
    def is_real(self) -> jax.Array:
        """(rows, tokens), False for padding."""
        return self.segments != 0

    def allowed(self, window: int | None) -> jax.Array:
        """(rows, query tokens, key tokens): whether the query attends to the key.

        An example's tokens stand side by side, so two of them are as many positions apart as slots.
        """
        slots = jnp.arange(self.segments.shape[1])
        same_example = self.segments[:, :, None] == self.segments[:, None, :]
        return same_example & causal(slots, slots, window)


def causal(query_slots: jax.Array, key_slots: jax.Array, window: int | None) -> jax.Array:
    """(query tokens, key tokens): whether the key is at or before the query, and inside its window."""
    distance = query_slots[:, None] - key_slots[None, :]
    return (distance >= 0) & (distance < window) if window else distance >= 0
