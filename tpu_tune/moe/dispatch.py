"""Sorts one device's tokens by expert, and sums the results back. Each is the other's gradient.

Both are gathers. Left to JAX, their gradients would be scatter-adds, which TPUs run a row at a time.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from tpu_tune.moe.routing import SAVED


class Order(NamedTuple):
    """An assignment is one token's choice of one expert, numbered as in a flat (top_k, tokens) array."""

    assignments: jax.Array
    """All of them, sorted by expert. Those for no expert here come last."""
    tokens: jax.Array
    """(rows,) the token of each of the first sorted assignments."""
    rows: jax.Array
    """(top_k, tokens) each assignment's place in that order."""
    sizes: jax.Array
    """(experts,) assignments for each."""


def sort_by_expert(chosen: jax.Array, experts: int, rows: int) -> Order:
    """Choices outside `range(experts)` are left out. The rest must fit in `rows`."""
    flat = jnp.where((chosen >= 0) & (chosen < experts), chosen, experts).reshape(-1)
    assignments = jnp.argsort(flat, stable=True)
    places = jnp.argsort(assignments, stable=False).reshape(chosen.shape)
    order = Order(assignments, assignments[:rows] % chosen.shape[1], places, count(chosen, experts))
    return Order(*(checkpoint_name(part, SAVED) for part in order))


def count(chosen: jax.Array, experts: int) -> jax.Array:
    return jnp.sum(chosen.reshape(-1) == jnp.arange(experts)[:, None], axis=1, dtype=jnp.int32)


@jax.custom_vjp
def spread(x: jax.Array, order: Order) -> jax.Array:
    """(tokens, width) to (rows, width)."""
    return x.at[order.tokens].get(mode="promise_in_bounds")


@jax.custom_vjp
def collect(y: jax.Array, order: Order) -> jax.Array:
    """(rows, width) to (tokens, width): the sum of each token's rows, in float32."""
    used = order.rows < order.sizes.sum()
    parts = y.at[jnp.where(used, order.rows, 0)].get(mode="promise_in_bounds")
    each = [
        jnp.where(mask[:, None], part, 0).astype(jnp.float32) for mask, part in zip(used, parts, strict=True)
    ]
    return sum(each[1:], each[0]).astype(y.dtype)


@jax.custom_vjp
def sorted_weights(weights: jax.Array, order: Order) -> jax.Array:
    """(top_k, tokens) to (rows,). For single numbers, a sort is faster than a gather."""
    return jax.lax.sort_key_val(order.rows.reshape(-1), weights.reshape(-1), is_stable=False)[1][
        : len(order.tokens)
    ]


def _unsort_weights(order: Order, d_sorted: jax.Array) -> tuple[jax.Array, None]:
    padded = jnp.pad(d_sorted, (0, order.rows.size - len(d_sorted)))
    padded = jnp.where(jnp.arange(len(padded)) < order.sizes.sum(), padded, 0)
    return jax.lax.sort_key_val(order.assignments, padded, is_stable=False)[1].reshape(order.rows.shape), None


def _keeping_order(function: Any) -> Any:
    return lambda x, order: (function(x, order), order)


spread.defvjp(_keeping_order(spread), lambda order, d_rows: (collect(d_rows, order), None))
collect.defvjp(_keeping_order(collect), lambda order, d_tokens: (spread(d_tokens, order), None))
sorted_weights.defvjp(_keeping_order(sorted_weights), _unsort_weights)
