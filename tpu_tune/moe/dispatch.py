"""Sorts one device's tokens by expert, and sums the results back. Each is the other's gradient.

Both are gathers. Left to JAX, their gradients would be scatter-adds, which TPUs run a row at a time.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from tpu_tune.moe.routing import SAVED


class SortOrder(NamedTuple):
    """An assignment is one token's choice of one expert, numbered as in a flat (top_k, tokens) array."""

    assignments: jax.Array
    """All of them, sorted by expert. Those for no expert here come last."""
    tokens: jax.Array
    """(rows,) the token of each of the first sorted assignments."""
    rows: jax.Array
    """(top_k, tokens) each assignment's place in that order."""
    sizes: jax.Array
    """(experts,) the number of assignments of each."""


def sort_by_expert(chosen: jax.Array, experts: int, rows: int) -> SortOrder:
    """Choices outside `range(experts)` are left out. The rest must fit in `rows`."""
    flat = jnp.where((chosen >= 0) & (chosen < experts), chosen, experts).reshape(-1)
    assignments = jnp.argsort(flat, stable=True)
    places = jnp.argsort(assignments, stable=False).reshape(chosen.shape)
    order = SortOrder(assignments, assignments[:rows] % chosen.shape[1], places, count(chosen, experts))
    return SortOrder(*(checkpoint_name(part, SAVED) for part in order))


def count(chosen: jax.Array, experts: int) -> jax.Array:
    """(experts,) how often each occurs in `chosen`."""
    return jnp.sum(chosen.reshape(-1) == jnp.arange(experts)[:, None], axis=1, dtype=jnp.int32)


@jax.custom_vjp
def permute(x: jax.Array, order: SortOrder) -> jax.Array:
    """(tokens, width) to (rows, width)."""
    return x.at[order.tokens].get(mode="promise_in_bounds")


@jax.custom_vjp
def combine(y: jax.Array, order: SortOrder) -> jax.Array:
    """(rows, width) to (tokens, width): the sum of each token's rows, in float32."""
    used = order.rows < order.sizes.sum()
    parts = y.at[jnp.where(used, order.rows, 0)].get(mode="promise_in_bounds")
    terms = [
        jnp.where(mask[:, None], part, 0).astype(jnp.float32) for mask, part in zip(used, parts, strict=True)
    ]
    return sum(terms[1:], terms[0]).astype(y.dtype)


@jax.custom_vjp
def sorted_weights(weights: jax.Array, order: SortOrder) -> jax.Array:
    """(top_k, tokens) to (rows,). For single numbers, a sort is faster than a gather."""
    _, by_row = jax.lax.sort_key_val(order.rows.reshape(-1), weights.reshape(-1), is_stable=False)
    return by_row[: len(order.tokens)]


def _unsort_weights(order: SortOrder, d_sorted: jax.Array) -> tuple[jax.Array, None]:
    padded = jnp.pad(d_sorted, (0, order.rows.size - len(d_sorted)))
    padded = jnp.where(jnp.arange(len(padded)) < order.sizes.sum(), padded, 0)
    _, d_weights = jax.lax.sort_key_val(order.assignments, padded, is_stable=False)
    return d_weights.reshape(order.rows.shape), None


def _keeping_order(function: Any) -> Any:
    return lambda x, order: (function(x, order), order)


permute.defvjp(_keeping_order(permute), lambda order, d_rows: (combine(d_rows, order), None))
combine.defvjp(_keeping_order(combine), lambda order, d_tokens: (permute(d_tokens, order), None))
sorted_weights.defvjp(_keeping_order(sorted_weights), _unsort_weights)
