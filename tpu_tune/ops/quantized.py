"""QLoRA: frozen kernels as int8 or int4, with a bfloat16 scale for each block of their inputs.

A kernel's inputs are its last dimension but one. The host quantizes, and the devices dequantize.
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
    """The values, and the scales (..., inputs / size, outputs).

    A block's largest magnitude maps to the lowest integer, which reaches one further than the highest.
    """
    lowest = jnp.iinfo(dtype).min
    blocks = np.asarray(kernel, np.float32).reshape(*kernel.shape[:-2], -1, size, kernel.shape[-1])
    low, high = blocks.min(axis=-2), blocks.max(axis=-2)
    scales = (np.where(-low > high, low, high) / lowest).astype(jnp.bfloat16)
    steps = scales.astype(np.float32)[..., None, :]
    with np.errstate(invalid="ignore"):  # A weight that is not finite stays so, through its scale.
        values = np.rint(blocks / np.where(steps == 0, 1, steps)).clip(lowest, -lowest - 1).astype(np.int8)
    return values.reshape(kernel.shape).astype(jnp.dtype(dtype)), scales


def dequantized(values: jax.Array, scales: jax.Array, dtype: Any) -> jax.Array:
    blocks = values.reshape(*scales.shape[:-1], -1, values.shape[-1])
    return (blocks.astype(dtype) * scales[..., None, :].astype(dtype)).reshape(values.shape)


class LazyQuantized:
    """The values or the scales of a stored kernel. Only the part that is indexed is read and quantized."""

    def __init__(self, kernel: Any, inputs: int, dtype: str, gives_scales: bool) -> None:
        self._kernel, self._dtype, self._gives_scales = kernel, dtype, gives_scales
        self._size = block_size(inputs)
        self.ndim = kernel.ndim
        self.base = kernel  # As for a NumPy view: it leads the loader to the mapped file.

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        size, rows = self._size, index[-2]
        if self._gives_scales:
            start, stop = rows.start * size, rows.stop * size
        else:  # Whole blocks are read.
            start, stop = rows.start // size * size, math.ceil(rows.stop / size) * size
        values, scales = quantized(
            self._kernel[(*index[:-2], slice(start, stop), index[-1])], self._dtype, size
        )
        if self._gives_scales:
            return scales
        return values[..., rows.start - start : rows.stop - start, :]
