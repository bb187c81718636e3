"""Which device holds which expert: the greedy choice, its load, and the move itself."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tpu_tune.moe.ragged import AXIS


def place(load: np.ndarray, hosts: Sequence[int]) -> np.ndarray:
    """Each expert's slot, for one layer's `load` (experts,). `hosts` gives each device's host.

    The busiest expert goes first, to the idlest host with room, and there to the idlest device with room.
    """
    host_of, room = np.asarray(hosts), len(load) // len(hosts)
    held, taken = np.zeros(len(hosts), int), np.zeros(len(hosts))
    slots = np.empty(len(load), np.int32)
    for expert in np.argsort(-load, kind="stable"):
        device = min(
            np.flatnonzero(held < room), key=lambda d: (taken[host_of == host_of[d]].mean(), taken[d])
        )
        slots[expert] = device * room + held[device]
        held[device] += 1
        taken[device] += load[expert]
    return slots


def device_load(load: np.ndarray, slots: np.ndarray, devices: int) -> np.ndarray:
    """(layers, experts) to (layers, devices)."""
    return np.take_along_axis(load, np.argsort(slots), axis=1).reshape(len(load), devices, -1).sum(axis=2)


def imbalance(load: np.ndarray, slots: np.ndarray, devices: int) -> np.ndarray:
    """(layers,) the busiest device's load over the mean."""
    loads = device_load(load, slots, devices)
    return loads.max(axis=1) / np.maximum(loads.mean(axis=1), 1e-9)


def moved(banks: jax.Array, old: np.ndarray, new: np.ndarray) -> jax.Array:
    """`banks` (layers, experts, ...), which is donated, with each expert in its `new` slot."""
    return _move(banks, np.take_along_axis(old, np.argsort(new), axis=1).astype(np.int32), banks.sharding)


@jax.jit(static_argnums=2, donate_argnums=0)
def _move(banks: jax.Array, sources: jax.Array, sharding: NamedSharding) -> jax.Array:
    """A layer at a time, the experts go round the ring, and each device keeps those that it wants."""
    devices = sharding.mesh.shape[AXIS]
    ring = [(device, (device + 1) % devices) for device in range(devices)]

    def on_device(banks: jax.Array, sources: jax.Array) -> jax.Array:
        def one_layer(layer: jax.Array, banks: jax.Array) -> jax.Array:
            owners, places = jnp.divmod(sources[layer], banks.shape[1])

            def one_hop(hops: jax.Array, carry: Any) -> Any:
                passing, kept = carry
                wanted = owners == (jax.lax.axis_index(AXIS) - hops) % devices
                kept = jnp.where(wanted.reshape(-1, *[1] * (kept.ndim - 1)), passing[places], kept)
                return jax.lax.ppermute(passing, AXIS, ring), kept

            return banks.at[layer].set(jax.lax.fori_loop(0, devices, one_hop, (banks[layer],) * 2)[1])

        return jax.lax.fori_loop(0, len(banks), one_layer, banks)

    specs = (sharding.spec, PartitionSpec(None, AXIS))
    mapped = jax.shard_map(on_device, mesh=sharding.mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
    return mapped(banks, sources)
