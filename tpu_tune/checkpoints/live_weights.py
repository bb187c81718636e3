"""Weights that are in memory, read as a checkpoint's are: on the host, one layer at a time."""

import functools
import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from tpu_tune.errors import UserError
from tpu_tune.model.weight import Weight
from tpu_tune.ops.quantized import SCALES, dequantized
from tpu_tune.storage.folders import cache_folder, key_of

Arrays = Mapping[str, jax.Array | np.ndarray]
"""By path, on the devices or on the host."""


@dataclass(frozen=True, eq=False)
class LiveWeights:
    arrays: Arrays
    computed_in: str | None = None
    """The type to which the model rounds them, to nearest, whenever it runs."""
    read_missing: Callable[[Weight], Iterable[np.ndarray]] | None = None
    """Gives a weight that `arrays` lack."""

    @property
    def dtype(self) -> str:
        """The smallest type that holds them all."""
        is_narrow = all(array.dtype.itemsize < 4 for array in self.arrays.values())
        return "bfloat16" if is_narrow and self.computed_in == "bfloat16" else "float32"

    def holds(self, path: str) -> bool:
        return path in self.arrays or bool(self.read_missing)

    def read(self, weight: Weight) -> Iterator[np.ndarray]:
        """In float32. A quantized kernel has the values that the model computes with."""
        layers: Iterable[Any]
        if weight.path + SCALES in self.arrays:
            values: Iterable[Any] = layers_of(self.arrays[weight.path], weight)
            scales: Iterable[Any] = layers_of(self.arrays[weight.path + SCALES], weight)
            layers = map(functools.partial(dequantized, dtype=np.float32), values, scales)
        elif weight.path in self.arrays:
            layers = layers_of(self.arrays[weight.path], weight)
        elif self.read_missing:
            layers = self.read_missing(weight)
        else:
            raise UserError(f"The model in memory has no {weight.path}. Give the folder that it came from.")
        return (np.asarray(layer, np.float32, order="C") for layer in layers)

    def digest(self) -> str:
        """For adapters, which are on the host."""
        return key_of(
            [
                hashlib.sha256(np.asarray(self.arrays[path]).tobytes()).hexdigest()
                for path in sorted(self.arrays)
            ]
        )


def layers_of(array: jax.Array | np.ndarray, weight: Weight) -> Iterator[np.ndarray]:
    """Each layer of a stack, or else the whole array. If it spans several hosts, all must read it."""
    if isinstance(array, np.ndarray):
        yield from array if weight.stacked else [array]
    elif weight.stacked:
        yield from (_fetched(_row(array, row)) for row in range(len(array)))
    else:
        yield _fetched(jnp.copy(array))  # JAX keeps the host's copy of an array for as long as that lives.


def on_host(array: jax.Array | np.ndarray, weight: Weight, in_file: bool = False) -> np.ndarray:
    """A copy of the whole array, in host memory or mapped from a file that disappears with it."""
    copy: np.ndarray
    if in_file:
        (scratch := cache_folder("scratch")).mkdir(exist_ok=True)
        with tempfile.TemporaryFile(dir=scratch) as file:
            copy = np.memmap(file, array.dtype, "w+", shape=array.shape)
    else:
        copy = np.empty(array.shape, array.dtype)
    for row, layer in zip(copy if weight.stacked else [copy], layers_of(array, weight), strict=True):
        row[...] = layer
    return copy


@jax.jit
def _row(stack: jax.Array, row: int) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stack, row, keepdims=False)


def _fetched(array: jax.Array) -> np.ndarray:
    if array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)
