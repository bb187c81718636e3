"""An all-to-all over the `expert` axis, of rows that are sorted by expert. Runs inside `shard_map`."""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from tpu_tune.moe.device_groups import DeviceGroup
from tpu_tune.ops.tuning import LANES, has_kernels
from tpu_tune.sharding.target import Target

Transport = Literal["native", "emulated", "gather"]
"""`lax.ragged_all_to_all`, which only TPUs have; its emulation on a CPU; or an all-gather of the rows."""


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
    return "emulated" if target.simulated else "native"


def transfers(sizes: jax.Array, rank: Any) -> tuple[Transfer, Transfer]:
    """The transfers out and back for the device `rank`. `sizes` is (senders, experts), the same everywhere.

    Rows arrive sorted by expert, and then by sender, so the receiver need not sort again.
    """
    devices = len(sizes)
    sizes = sizes.reshape(devices, devices, -1)  # sender, receiver, the receiver's expert
    at_sender = _starts(sizes.reshape(devices, -1)).reshape(sizes.shape)
    arriving = sizes.transpose(1, 2, 0)
    at_receiver = _starts(arriving.reshape(devices, -1)).reshape(arriving.shape).transpose(2, 0, 1)
    out = (at_sender[rank], sizes[rank], at_receiver[rank], sizes[:, rank])
    back = (at_receiver[:, rank], sizes[:, rank], at_sender[:, rank], sizes[rank])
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
    x: jax.Array,
    out: Transfer,
    back: Transfer,
    rows: int,
    own_rows: int,
    group: DeviceGroup,
    transport: Transport,
) -> jax.Array:
    """x (own_rows, ...) to the (rows, ...) that arrive here."""
    if transport == "gather":  # The transfer back says where each slice comes from.
        return _gathered_slices(x, back.output_offsets, back.send_sizes, back.input_offsets, rows, group, 0)
    if transport == "emulated":
        return _emulated(x, out, rows, group)
    return jax.lax.ragged_all_to_all(
        x, jax.lax.empty((rows, *x.shape[1:]), x.dtype), *out, **group.axis_kwargs
    )


def _send_forward(x: jax.Array, out: Transfer, back: Transfer, *static: Any) -> tuple[jax.Array, Any]:
    return send(x, out, back, *static), (out, back)


def _send_backward(
    rows: int, own_rows: int, group: DeviceGroup, transport: Transport, saved: Any, d_y: jax.Array
) -> Any:
    out, back = saved
    return send(d_y, back, out, own_rows, rows, group, transport), None, None


send.defvjp(_send_forward, _send_backward)


def _emulated(x: jax.Array, out: Transfer, rows: int, group: DeviceGroup) -> jax.Array:
    """`lax.ragged_all_to_all` by its documented meaning, from the same arguments.

    On a TPU, rows that nothing is sent to hold whatever was in memory. Here they hold NaN, and so does a
    slice whose sender and receiver disagree on its size, so that any use of them shows.
    """
    sent = jnp.stack([out.input_offsets, out.send_sizes, out.output_offsets])
    sources, sizes, targets = jax.lax.all_to_all(
        sent, split_axis=1, concat_axis=1, tiled=True, **group.axis_kwargs
    )
    agreed = jnp.where(sizes == out.recv_sizes, sizes, 0)
    return _gathered_slices(x, sources, agreed, targets, rows, group, jnp.nan)


def _gathered_slices(
    x: jax.Array,
    sources: jax.Array,
    sizes: jax.Array,
    targets: jax.Array,
    rows: int,
    group: DeviceGroup,
    fill: float,
) -> jax.Array:
    """Each slice that arrives here has `sizes` rows, at `sources` on its sender and at `targets` here."""
    senders = jnp.arange(len(sources)) // (len(sources) // group.count)
    within = jnp.arange(rows)[:, None] - targets
    inside = (within >= 0) & (within < sizes)
    origins = jnp.where(inside, senders * len(x) + sources + within, 0).sum(axis=1)
    is_received = inside.any(axis=1).reshape(-1, *[1] * (x.ndim - 1))
    return jnp.where(is_received, group.gather(x)[origins], fill)
