"""Tensors in weight files, read through memory maps.

safetensors' and h5py's own readers copy slices of the stored layout. A map can also be reshaped and
transposed before it is sliced, so that a host reads only its own shards.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from tpu_tune.errors import UserError

_DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_PACKED_TYPES: dict[str, Any] = {"U8": np.uint8, "F8_E4M3": ml_dtypes.float8_e4m3fn}
_SAMPLE_BYTES = 1024
_COMPARED_ROWS = 1024


@dataclass(frozen=True)
class MappedTensor:
    """Where a tensor lies in a file."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    stored_type: str
    """As safetensors spells it, such as "BF16"."""
    is_packed: bool = False
    """Whether it is known to be a part of a quantized tensor, and so may have an 8-bit type."""

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.stored_type not in self._types:
            raise UserError(
                f"{self.file} holds {self.stored_type} weights. Use a model that is not quantized."
            )
        return np.dtype(self._types[self.stored_type])

    @property
    def _types(self) -> dict[str, Any]:
        return _DTYPES | _PACKED_TYPES if self.is_packed else _DTYPES

    def map(self) -> np.ndarray:
        """The tensor, mapped and unread, so that any slice of any view of it reads only its own pages."""
        return np.memmap(self.file, self.dtype, "r", self.offset, self.shape)

    def read(self, box: tuple[slice, ...]) -> np.ndarray:
        return np.array(self.map()[box])

    def samples(self) -> bytes:
        """The shape and, of a float tensor, some bytes from the start, the middle and the end."""
        shape = repr(self.shape).encode()
        if self.stored_type not in self._types:
            return shape
        size = math.prod(self.shape) * self.dtype.itemsize
        length = min(size, _SAMPLE_BYTES)
        starts = (0, (size - length) // 2, size - length)
        with self.file.open("rb", buffering=0) as stream:
            return shape + b"".join(os.pread(stream.fileno(), length, self.offset + at) for at in starts)


class StackedExperts:
    """Acts as one array (experts, inputs, outputs), over a tensor (outputs, inputs) for each expert.

    A slice maps only its own experts: each map holds a file open, and a model has thousands.
    """

    ndim = 3

    def __init__(self, tensors: Sequence[MappedTensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        experts, inputs, outputs = index
        matrices = [tensor.read((outputs, inputs)) for tensor in self._tensors[experts]]
        return np.stack(matrices).swapaxes(1, 2)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:, :, :], dtype)


def are_equal(one: MappedTensor, other: MappedTensor) -> bool:
    """Whether two matrices hold the same values. It reads only as far as the first difference."""
    if one.shape != other.shape:
        return False
    for start in range(0, one.shape[0], _COMPARED_ROWS):
        rows = slice(start, start + _COMPARED_ROWS)
        if not np.array_equal(one.map()[rows].astype(np.float32), other.map()[rows].astype(np.float32)):
            return False
    return True


def mean_row(matrix: np.ndarray) -> np.ndarray:
    """In float32. No copy of the matrix is made."""
    return np.asarray(matrix).mean(axis=0, dtype=np.float64).astype(np.float32)


def differing_rows(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The rows that both matrices have, and in which `one` is not `other` rounded to its type."""
    count = min(len(one), len(other))
    differs = np.zeros(count, bool)
    for start in range(0, count, _COMPARED_ROWS):
        rows = slice(start, min(start + _COMPARED_ROWS, count))
        differs[rows] = (one[rows] != other[rows].astype(one.dtype)).any(axis=1)
    return np.flatnonzero(differs)
