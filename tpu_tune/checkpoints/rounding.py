"""Stochastic rounding, which keeps on average the updates that are smaller than a type's spacing.

A tuned weight lies close to its pretrained value, so rounding to nearest would mostly give that value back.
"""

import zlib
from collections.abc import Iterable, Iterator

import jax.numpy as jnp
import numpy as np

_PIECE = 2**16
"""Values that are rounded at a time, so that the scratch arrays stay in the processor's cache."""


def stochastically(layers: Iterable[np.ndarray], dtype: str, name: str) -> Iterator[np.ndarray]:
    """Float32 `layers` in `dtype`. The `name` seeds the rounding, and a value that `dtype` holds is kept."""
    if dtype == "float32":
        yield from layers
        return
    random = np.random.PCG64(zlib.crc32(name.encode()))  # Its raw stream is the same in every NumPy.
    for layer in layers:
        yield _rounded(layer, dtype, random)


def _rounded(layer: np.ndarray, dtype: str, random: np.random.PCG64) -> np.ndarray:
    """Adds uniform noise to the low bits that `dtype` lacks, and cuts them off. A carry rounds up."""
    low_bits = np.uint32(2 ** (jnp.finfo("float32").nmant - jnp.finfo(dtype).nmant) - 1)
    bits = layer.reshape(-1).view(np.uint32)
    rounded = np.empty(bits.size, jnp.dtype(dtype))
    for start in range(0, bits.size, _PIECE):
        piece = bits[start : start + _PIECE]
        noise = random.random_raw(_PIECE // 4).view(np.uint16)[: piece.size] & low_bits
        rounded[start : start + _PIECE] = ((piece + noise) & ~low_bits).view(np.float32)
    return rounded.reshape(layer.shape)
