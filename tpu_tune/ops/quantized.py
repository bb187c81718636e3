"""Frozen kernels as small integers, with a bfloat16 scale for each block of their inputs.

A kernel's inputs are its last dimension but one. The host quantizes, and the devices widen.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_tune.ops.tuning import QUANTIZED_BLOCK

SCALES = "_scales"
"""Added to a kernel's path."""


def block_size(inputs: int) -> int:
    return math.gcd(inputs, QUANTIZED_BLOCK)


def quantized(kernel: np.ndarray, dtype: str, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The values and the scales. A block's extreme gets the lowest value, which has no positive twin."""
    lowest = jnp.iinfo(dtype).min
    blocks = np.asarray(kernel, np.float32).reshape(*kernel.shape[:-2], -1, size, kernel.shape[-1])
    low, high = blocks.min(axis=-2), blocks.max(axis=-2)
    scales = (np.where(-low > high, low, high) / lowest).astype(jnp.bfloat16)
    steps = scales.astype(np.float32)[..., None, :]
    with np.errstate(invalid="ignore"):  # A weight that is not finite stays so, through its scale.
        values = np.rint(blocks / np.where(steps == 0, 1, steps)).clip(lowest, -lowest - 1).astype(np.int8)
    return values.reshape(kernel.shape).astype(jnp.dtype(dtype)), scales


def widened(values: jax.Array, scales: jax.Array, dtype: Any) -> jax.Array:
    blocks = values.reshape(*scales.shape[:-1], -1, values.shape[-1])
    return (blocks.astype(dtype) * scales[..., None, :].astype(dtype)).reshape(values.shape)


class Lazy:
    """The values or the scales of a stored kernel. Only the part that is indexed is read and quantized."""

    def __init__(self, kernel: Any, inputs: int, dtype: str, gives_scales: bool) -> None:
        self._kernel, self._size, self._dtype, self._gives_scales = (
            kernel,
            block_size(inputs),
            dtype,
            gives_scales,
        )
        self.ndim = kernel.ndim
        self.base = kernel  # As for a NumPy view: it leads the loader to the mapped file.

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        size, rows = self._size, index[-2]
        first, last = (
            (rows.start, rows.stop) if self._gives_scales else (rows.start // size, -(-rows.stop // size))
        )
        part = self._kernel[(*index[:-2], slice(first * size, last * size), index[-1])]
        values, scales = quantized(part, self._dtype, size)
        return (
            scales
            if self._gives_scales
            else values[..., rows.start - first * size : rows.stop - first * size, :]
        )
