"""Moves host arrays straight into their shards."""

import functools
import math
import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_PIECE_BYTES = 2**27


def place(blocks: Sequence[Any], target: jax.ShapeDtypeStruct) -> jax.Array:
    """`target`, filled from one array for each block of a stack, or from a single array.

    The host assembles a few blocks of one shard at a time, and no device receives more than its own.
    """
    stacked = blocks[0].ndim < target.ndim
    owners: dict[tuple[tuple[int, int, int], ...], list[jax.Device]] = {}
    for device, slices in target.sharding.addressable_devices_indices_map(target.shape).items():
        bounds = tuple(s.indices(size) for s, size in zip(slices, target.shape, strict=True))
        owners.setdefault(bounds, []).append(device)
    shape = target.sharding.shard_shape(target.shape)
    step = max(1, _PIECE_BYTES // (math.prod(shape[1:]) * target.dtype.itemsize)) if stacked else shape[0]
    shards: dict[jax.Device, jax.Array] = {}
    with ThreadPoolExecutor(8) as threads:
        for bounds, devices in owners.items():
            index = tuple(slice(*bound) for bound in bounds)
            for first in range(0, shape[0], step):
                piece = np.empty((min(step, shape[0] - first), *shape[1:]), target.dtype)
                if stacked:
                    list(threads.map(_copy, piece, blocks[index[0]][first:], [index[1:]] * len(piece)))
                else:
                    _copy(piece, blocks[0], index)
                for device in devices:
                    arrived = jax.device_put(piece, device)
                    if len(piece) < shape[0]:
                        shard = shards[device] if first else jnp.zeros(shape, target.dtype, device=device)
                        arrived = _written(shard, arrived, first)
                    shards[device] = arrived.block_until_ready()
    return jax.make_array_from_single_device_arrays(target.shape, target.sharding, list(shards.values()))


@functools.partial(jax.jit, donate_argnums=0)
def _written(shard: jax.Array, piece: jax.Array, first: int) -> jax.Array:
    # As integers, since a CPU would widen bfloat16 and with that copy the whole shard.
    bits = jnp.dtype(f"uint{8 * shard.dtype.itemsize}") if shard.dtype.itemsize > 1 else shard.dtype
    return jax.lax.dynamic_update_slice_in_dim(shard.view(bits), piece.view(bits), first, 0).view(shard.dtype)


def _copy(destination: np.ndarray, block: np.ndarray, index: tuple[slice, ...]) -> None:
    source = block[index]
    # Stored kernels are transposed. In narrow strips, both sides of the copy stay in the cache.
    for start in range(0, source.shape[-1], 128):
        destination[..., start : start + 128] = source[..., start : start + 128]
    _release_pages(block)


def _release_pages(array: Any) -> None:
    """If `array` is a view of a mapped file, every page that was read would stay in this process."""
    while hasattr(array, "base"):
        array = array.base
    if isinstance(array, mmap.mmap):
        array.madvise(mmap.MADV_DONTNEED)
