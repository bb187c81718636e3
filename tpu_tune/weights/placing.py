"""Moves host arrays straight into their shards."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np


def place(blocks: Sequence[np.ndarray], target: jax.ShapeDtypeStruct) -> jax.Array:
    """`target`, filled from one array for each block of a stack, or from a single array.

    The host assembles one shard at a time, and no device receives more than its own.
    """
    stacked = blocks[0].ndim < target.ndim
    owners: dict[tuple[tuple[int, int, int], ...], list[jax.Device]] = {}
    for device, slices in target.sharding.addressable_devices_indices_map(target.shape).items():
        bounds = tuple(s.indices(size) for s, size in zip(slices, target.shape, strict=True))
        owners.setdefault(bounds, []).append(device)
    shards = []
    with ThreadPoolExecutor(8) as threads:
        for bounds, devices in owners.items():
            index = tuple(slice(*bound) for bound in bounds)
            shard = np.empty(target.sharding.shard_shape(target.shape), target.dtype)
            parts = [block[index[1:]] for block in blocks[index[0]]] if stacked else [blocks[0][index]]
            list(threads.map(_copy, shard if stacked else [shard], parts))
            shards += jax.block_until_ready([jax.device_put(shard, device) for device in devices])
    return jax.make_array_from_single_device_arrays(target.shape, target.sharding, shards)


def _copy(destination: np.ndarray, source: np.ndarray) -> None:
    # Stored kernels are transposed. In narrow strips, both sides of the copy stay in the cache.
    for start in range(0, source.shape[-1], 128):
        destination[..., start : start + 128] = source[..., start : start + 128]
