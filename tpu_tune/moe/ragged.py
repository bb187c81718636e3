"""An all-to-all over the `expert` axis, of rows that are sorted by expert. Runs inside `shard_map`."""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from tpu_tune.moe.peers import Peers
from tpu_tune.ops.tuning import LANES, has_kernels
from tpu_tune.sharding.target import Target

Transport = Literal["native", "stand_in", "gather"]
"""`lax.ragged_all_to_all`, which only TPUs have; a CPU's imitation of it; or an all-gather of the rows."""


class Transfer(NamedTuple):
    """The arguments of `lax.ragged_all_to_all`: a slice for each pair of a device and a local expert."""

    input_offsets: jax.Array
    send_sizes: jax.Array
    output_offsets: jax.Array
    """Where each slice that is sent starts on the device that gets it."""
    recv_sizes: jax.Array


def transport_for(target: Target) -> Transport:
    if not (target.is_tpu and has_kernels(target.device_kind)):
        return "gather"
    return "stand_in" if target.simulated else "native"


def transfers(sizes: jax.Array, me: Any) -> tuple[Transfer, Transfer]:
    """The way out and the way back for device `me`. `sizes` is (senders, experts), the same everywhere.

    Rows arrive sorted by expert, and then by sender, so the receiver need not sort again.
    """
    devices = len(sizes)
    sizes = sizes.reshape(devices, devices, -1)  # sender, receiver, the receiver's expert
    at_sender = _starts(sizes.reshape(devices, -1)).reshape(sizes.shape)
    arriving = sizes.transpose(1, 2, 0)
    at_receiver = _starts(arriving.reshape(devices, -1)).reshape(arriving.shape).transpose(2, 0, 1)
    out = (at_sender[me], sizes[me], at_receiver[me], sizes[:, me])
    back = (at_receiver[:, me], sizes[:, me], at_sender[:, me], sizes[me])
    return Transfer(*(a.reshape(-1) for a in out)), Transfer(*(a.reshape(-1) for a in back))


def _starts(sizes: jax.Array) -> jax.Array:
    return jnp.cumsum(sizes, axis=-1) - sizes


def fold(x: jax.Array) -> jax.Array:
    """To be sent, a row must lie in one piece of memory. Rows folded into lanes get there fastest."""
    return x.reshape(len(x), -1, math.gcd(x.shape[1], LANES))


def unfold(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5, 6))
def send(
    x: jax.Array, way: Transfer, back: Transfer, rows: int, own_rows: int, peers: Peers, transport: Transport
) -> jax.Array:
    """x (own_rows, ...) to the (rows, ...) that arrive here."""
    if transport == "gather":  # The way back says where each slice comes from.
        return _gathered_slices(x, back.output_offsets, back.send_sizes, back.input_offsets, rows, peers, 0)
    if transport == "stand_in":
        return _stand_in(x, way, rows, peers)
    return jax.lax.ragged_all_to_all(x, jax.lax.empty((rows, *x.shape[1:]), x.dtype), *way, **peers.among)


def _send_forward(x: jax.Array, way: Transfer, back: Transfer, *static: Any) -> tuple[jax.Array, Any]:
    return send(x, way, back, *static), (way, back)


def _send_backward(
    rows: int, own_rows: int, peers: Peers, transport: Transport, ways: Any, d_y: jax.Array
) -> Any:
    return send(d_y, ways[1], ways[0], own_rows, rows, peers, transport), None, None


send.defvjp(_send_forward, _send_backward)


def _stand_in(x: jax.Array, way: Transfer, rows: int, peers: Peers) -> jax.Array:
    """`lax.ragged_all_to_all` by its documented meaning, from the same arguments.

    On a TPU, rows that nothing is sent to hold whatever was in memory. Here they hold NaN, and so does a
    slice whose sender and receiver disagree on its size, so that any use of them shows.
    """
    sent = jnp.stack([way.input_offsets, way.send_sizes, way.output_offsets])
    sources, sizes, targets = jax.lax.all_to_all(sent, split_axis=1, concat_axis=1, tiled=True, **peers.among)
    agreed = jnp.where(sizes == way.recv_sizes, sizes, 0)
    return _gathered_slices(x, sources, agreed, targets, rows, peers, jnp.nan)


def _gathered_slices(
    x: jax.Array,
    sources: jax.Array,
    sizes: jax.Array,
    targets: jax.Array,
    rows: int,
    peers: Peers,
    fill: float,
) -> jax.Array:
    """Each slice that arrives here has `sizes` rows, at `sources` on its sender and at `targets` here."""
    senders = jnp.arange(len(sources)) // (len(sources) // peers.count)
    within = jnp.arange(rows)[:, None] - targets
    inside = (within >= 0) & (within < sizes)
    origins = jnp.where(inside, senders * len(x) + sources + within, 0).sum(axis=1)
    return jnp.where(inside.any(axis=1).reshape(-1, *[1] * (x.ndim - 1)), peers.gather(x)[origins], fill)
