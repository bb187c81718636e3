"""The short causal convolution in front of a recurrence. Each channel has a few taps of its own."""

import jax
import jax.numpy as jnp


def short_convolution(x: jax.Array, taps: jax.Array, segments: jax.Array, earlier: jax.Array) -> jax.Array:
    """In float32, for x (rows, tokens, channels) and taps (channels, width). The last is a token's own.

    A token sees only its own example. `earlier` (rows, width - 1, channels) comes before the first token, and
    belongs to the same example.
    """
    tokens, reach = x.shape[1], taps.shape[1] - 1
    inputs = jnp.concatenate([earlier.astype(x.dtype), x], axis=1)
    examples = jnp.pad(segments, ((0, 0), (reach, 0)), mode="edge")
    total = x * taps[:, reach].astype(jnp.float32)
    for tap in range(reach):
        is_own = (examples[:, tap : tap + tokens] == segments)[..., None]
        total += jnp.where(is_own, inputs[:, tap : tap + tokens], 0) * taps[:, tap].astype(jnp.float32)
    return total
