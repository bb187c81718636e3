"""Safetensors files: read as mapped arrays, and written in bounded pieces."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from tpu_tune.errors import UserError
from tpu_tune.storage.files import write_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_FILE_BYTES = 384 * 2**20
_COMPARED_ROWS = 1024


@dataclass(frozen=True)
class Tensor:
    """Where a tensor lies in a file."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    stored_type: str

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.stored_type not in _DTYPES:
            raise UserError(
                f"{self.file} holds {self.stored_type} weights. Use a model that is not quantized."
            )
        return np.dtype(_DTYPES[self.stored_type])

    def map(self) -> np.ndarray:
        """The tensor, mapped and unread, so that any slice of any view of it reads only its own pages."""
        return np.memmap(self.file, self.dtype, "r", self.offset, self.shape)

    def samples(self) -> bytes:
        """The shape, and some bytes from the start, the middle and the end."""
        size = math.prod(self.shape) * (
            np.dtype(_DTYPES[self.stored_type]).itemsize if self.stored_type in _DTYPES else 0
        )
        length = min(size, 1024)
        with self.file.open("rb", buffering=0) as stream:
            starts = (self.offset + (size - length) * part // 2 for part in range(3))
            return repr(self.shape).encode() + b"".join(
                os.pread(stream.fileno(), length, start) for start in starts
            )


def are_equal(one: Tensor, other: Tensor) -> bool:
    """Whether two matrices hold the same values. It reads only as far as the first difference."""
    if one.shape != other.shape:
        return False
    for start in range(0, one.shape[0], _COMPARED_ROWS):
        rows = slice(start, start + _COMPARED_ROWS)
        if not np.array_equal(one.map()[rows].astype(np.float32), other.map()[rows].astype(np.float32)):
            return False
    return True


def list_tensors(file: Path) -> dict[str, Tensor]:
    try:
        safetensors.safe_open(file, framework="numpy")  # Checks the header against the file's length.
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"The weight file {file} is damaged ({error}). Download or copy it again.") from None
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    return {
        name: Tensor(file, 8 + length + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"])
        for name, entry in header.items()
    }


def write_file(path: Path, tensors: dict[str, np.ndarray]) -> None:
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone.


def write_model(
    folder: Path, tensors: Iterable[tuple[str, np.ndarray]], file_bytes: int = _FILE_BYTES
) -> None:
    """Writes one file, or several and their index. Holds one file's tensors at a time."""
    parts: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        write_file(folder / f"{len(parts)}.part", held)
        parts.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and sum(t.nbytes for t in held.values()) + tensor.nbytes > file_bytes:
            flush()
        held[name] = tensor
        total += tensor.nbytes
    flush()
    files = [f"model-{n + 1:05}-of-{len(parts):05}.safetensors" for n in range(len(parts))]
    for number, file in enumerate(files):
        (folder / f"{number}.part").rename(folder / (file if len(parts) > 1 else SINGLE))
    if len(parts) > 1:
        weight_map = {name: file for file, names in zip(files, parts, strict=True) for name in names}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
