"""The checksum that a checkpoint stores for each array."""

from typing import Any

import numpy as np


def bit_sum(array: Any) -> Any:
    """The sum of a NumPy or JAX array's bit patterns, modulo 2**32. The sums of its parts add up to it."""
    return array.view(f"uint{8 * array.dtype.itemsize}").sum(dtype=np.uint32)
