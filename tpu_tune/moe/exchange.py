"""Brings tokens to their experts and the results back. All of this runs on one device, inside `shard_map`.

Shapes: x (tokens, hidden); `slots` and `weights` (top_k, tokens). A slot is an expert's place in the bank
over all devices, and padding has the slot -1. `rows` is the size of the buffer in front of the experts.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tpu_tune.cost.experts import Exchange, buffer_rows, overflow_rounds
from tpu_tune.moe import dispatch, ragged
from tpu_tune.moe.ragged import AXIS

Compute = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""This device's experts: sorted rows, their weights, and the rows of each expert, to weighted results."""


def on_one_device(
    compute: Compute, experts: int, x: jax.Array, slots: jax.Array, weights: jax.Array, rows: int
) -> jax.Array:
    order = dispatch.sort_by_expert(slots, experts, rows)
    results = compute(dispatch.spread(x, order), dispatch.sorted_weights(weights, order), order.sizes)
    return dispatch.collect(results, order)


def across_devices(
    compute: Compute,
    experts: int,
    x: jax.Array,
    slots: jax.Array,
    weights: jax.Array,
    *,
    exchange: Exchange,
    native: bool,
    all_axes: tuple[str, ...],
) -> jax.Array:
    """No token is ever dropped, and yet the buffer is sized for a usual load and not for the worst.

    If some device would get more than its buffer holds, all of them take their tokens in several rounds,
    each so small that it cannot overflow.
    """
    devices, (top_k, tokens) = jax.lax.axis_size(AXIS), slots.shape
    way: Any = _gather_and_scatter if exchange == "gather" else functools.partial(_all_to_all, native=native)
    rounds = overflow_rounds(experts, top_k, devices)
    rows = buffer_rows(tokens, experts, top_k, devices)
    if rounds == 1:
        return way(compute, experts, x, slots, weights, rows)
    # Computed again for the gradient: either branch would otherwise have to fill the other's saved arrays.
    at_once = jax.checkpoint(functools.partial(way, compute, experts, rows=rows), prevent_cse=False)

    def in_rounds(x: jax.Array, slots: jax.Array, weights: jax.Array) -> jax.Array:
        extra = (0, -tokens % rounds)
        x = jnp.pad(x, (extra, (0, 0))).reshape(rounds, -1, x.shape[1])
        slots, weights = (
            jnp.pad(a, ((0, 0), extra), constant_values=fill).reshape(top_k, rounds, -1).swapaxes(0, 1)
            for a, fill in ((slots, -1), (weights, 0))
        )
        with jax.named_scope("overflow"):  # For whoever prices the HLO.
            results = jax.lax.map(lambda parts: at_once(*parts), (x, slots, weights))
        return results.reshape(-1, x.shape[2])[:tokens]

    arriving = jax.lax.psum(dispatch.count(slots, experts), AXIS).reshape(devices, -1).sum(axis=1)
    return jax.lax.cond(jax.lax.pmax(arriving.max(), all_axes) <= rows, at_once, in_rounds, x, slots, weights)


def _gather_and_scatter(
    compute: Compute, experts: int, x: jax.Array, slots: jax.Array, weights: jax.Array, rows: int
) -> jax.Array:
    """Every device sees every token once, and picks out those for its own experts."""
    mine = experts // jax.lax.axis_size(AXIS)
    x = jax.lax.all_gather(x, AXIS, tiled=True)
    slots, weights = (jax.lax.all_gather(a, AXIS, axis=1, tiled=True) for a in (slots, weights))
    sums = on_one_device(compute, mine, x, slots - mine * jax.lax.axis_index(AXIS), weights, rows)
    return jax.lax.psum_scatter(sums.astype(jnp.float32), AXIS, tiled=True).astype(x.dtype)


def _all_to_all(
    compute: Compute,
    experts: int,
    x: jax.Array,
    slots: jax.Array,
    weights: jax.Array,
    rows: int,
    native: bool,
) -> jax.Array:
    """A token travels once for each expert that it chose, and to that expert's device alone."""

    def compute_there(x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        me, all_sizes = jax.lax.axis_index(AXIS), jax.lax.all_gather(sizes, AXIS)
        out, back = ragged.transfers(all_sizes, me)
        arrived = ragged.send(x, out, back, rows, len(x), native)
        # The native operation would pad each single number to a whole tile.
        arrived_weights = ragged.send(weights[:, None], out, back, rows, len(x), False)
        results = compute(
            arrived, arrived_weights[:, 0], all_sizes.sum(axis=0).reshape(len(all_sizes), -1)[me]
        )
        return ragged.send(results, back, out, len(x), rows, native)

    return on_one_device(compute_there, experts, x, slots, weights, slots.size)
