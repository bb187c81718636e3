"""A bank of experts that is stored as one tensor for each expert."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tpu_tune.checkpoints.formats.safetensors_files import Tensor


class ScatteredBank:
    """Acts as the array (experts, inputs, outputs). A slice reads only its own experts.

    The tensors are mapped when they are read: each mapping holds a file open, and a model has thousands.
    """

    ndim = 3

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        experts, inputs, outputs = index
        return np.stack([np.array(t.map()[outputs, inputs]) for t in self._tensors[experts]]).swapaxes(1, 2)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[(slice(None),) * 3], dtype)
