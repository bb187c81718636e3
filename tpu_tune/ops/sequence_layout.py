"""Where the tokens of a batch's rows stand, and which may attend to which."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class SequenceLayout(NamedTuple):
    """int32 arrays of shape (rows, tokens). A row holds several examples when it is packed."""

    positions: jax.Array
    """Counts from 0 in each example."""
    segments: jax.Array
    """Numbers a row's examples from 1. Padding is 0, and attends to itself so that no softmax is empty."""
    lengths: jax.Array | None = None
    """Only in generation, which sees a piece of each example: the length of the whole."""

    @property
    def is_real(self) -> jax.Array:
        """(rows, tokens), False for padding."""
        return self.segments != 0

    def example_lengths(self) -> jax.Array:
        """(rows, tokens): for each token, the length of its example."""
        if self.lengths is not None:
            return self.lengths
        segments = jnp.asarray(self.segments)
        slots = jnp.arange(segments.shape[1])
        is_last = segments != jnp.roll(segments, -1, axis=1)
        last = jax.lax.cummin(jnp.where(is_last, slots, slots[-1]), axis=1, reverse=True)
        return self.positions + 1 + last - slots

    def example_starts(self) -> jax.Array:
        """(rows, tokens): whether a real token follows one of another example, with any padding between."""
        segments = jnp.asarray(self.segments)
        last_real = jax.lax.cummax(jnp.where(segments != 0, jnp.arange(segments.shape[1]), 0), axis=1)
        latest = jnp.take_along_axis(segments, last_real, axis=1)
        before = jnp.pad(latest[:, :-1], ((0, 0), (1, 0)))
        return (before != 0) & (latest != before)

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
