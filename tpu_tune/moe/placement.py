"""Load balancing by expert migration: the greedy placement, the load that it gives, and the move itself."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tpu_tune.moe.device_groups import AXIS
from tpu_tune.sharding.mesh import ring_take


def place(load: np.ndarray, hosts: Sequence[int]) -> np.ndarray:
    """Each expert's slot, for one layer's `load` (experts,). `hosts` gives each device's host.

    The busiest expert goes first, to the idlest host with room, and there to the idlest device with room.
    """
    host_of, room = np.asarray(hosts), len(load) // len(hosts)
    placed, device_loads = np.zeros(len(hosts), int), np.zeros(len(hosts))
    slots = np.empty(len(load), np.int32)

    def busyness(device: int) -> tuple[float, float]:
        return device_loads[host_of == host_of[device]].mean(), device_loads[device]

    for expert in np.argsort(-load, kind="stable"):
        device = min(np.flatnonzero(placed < room).tolist(), key=busyness)
        slots[expert] = device * room + placed[device]
        placed[device] += 1
        device_loads[device] += load[expert]
    return slots


def device_load(load: np.ndarray, slots: np.ndarray, devices: int) -> np.ndarray:
    """(layers, experts) to (layers, devices)."""
    by_slot = np.take_along_axis(load, np.argsort(slots), axis=1)
    return by_slot.reshape(len(load), devices, -1).sum(axis=2)


def imbalance(load: np.ndarray, slots: np.ndarray, devices: int) -> np.ndarray:
    """(layers,) the busiest device's load over the mean."""
    loads = device_load(load, slots, devices)
    return loads.max(axis=1) / np.maximum(loads.mean(axis=1), 1e-9)


def moved(weights: jax.Array, old: np.ndarray, new: np.ndarray) -> jax.Array:
    """`weights` (layers, experts, ...), which is donated, with each expert in its `new` slot."""
    sources = np.take_along_axis(old, np.argsort(new), axis=1).astype(np.int32)
    return _move(weights, sources, weights.sharding)


@jax.jit(static_argnums=2, donate_argnums=0)
def _move(weights: jax.Array, sources: jax.Array, sharding: NamedSharding) -> jax.Array:
    """A layer at a time, so that little more memory is needed."""

    def on_device(weights: jax.Array, sources: jax.Array) -> jax.Array:
        def one_layer(layer: jax.Array, weights: jax.Array) -> jax.Array:
            return weights.at[layer].set(ring_take(weights[layer], sources[layer], AXIS))

        return jax.lax.fori_loop(0, len(weights), one_layer, weights)

    specs = (sharding.spec, PartitionSpec(sharding.spec[0], AXIS))
    mapped = jax.shard_map(on_device, mesh=sharding.mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
    return mapped(weights, sources)
