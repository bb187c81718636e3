"""Trained rows that take the place of a few in a frozen table, as with PEFT's `trainable_token_indices`.

They are an array of their own, so the table needs neither a gradient nor an optimizer's state.
"""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TokenRows:
    values: jax.Array
    """(count, width)."""
    ids: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """The row of the table that each replaces, in ascending order."""

    def over_embeddings(self, embedded: jax.Array, tokens: jax.Array) -> jax.Array:
        """`embedded` (..., width), with these rows wherever `tokens` (...) has their ids."""
        ids = jnp.asarray(self.ids, tokens.dtype)
        row = jnp.minimum(jnp.searchsorted(ids, tokens, method="compare_all"), len(ids) - 1)
        is_replaced = ids[row] == tokens
        return jnp.where(is_replaced[..., None], self.values[row].astype(embedded.dtype), embedded)

    def over_logits(self, logits: jax.Array, hidden: jax.Array) -> jax.Array:
        """The table's float32 `logits` (..., vocab) for `hidden` (..., width), with those of these rows."""
        values = self.values.astype(hidden.dtype)
        own = jnp.einsum("...h,nh->...n", hidden, values, preferred_element_type=jnp.float32)
        return logits.at[..., np.array(self.ids)].set(own, unique_indices=True, indices_are_sorted=True)

    def places_in_shard(self, first: jax.Array, size: int) -> jax.Array:
        """(count,): where each lies among `size` rows from `first` on. Others get `size`."""
        places = jnp.asarray(self.ids) - first
        return jnp.where((places >= 0) & (places < size), places, size)
