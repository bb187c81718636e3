"""Safetensors files: read as mapped arrays, and written a file at a time."""

from collections.abc import Iterable
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors
import safetensors.numpy

from tpu_tune.checkpoints.formats.mapped_tensors import MappedTensor
from tpu_tune.errors import UserError
from tpu_tune.storage.files import write_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_FILE_BYTES = 384 * 2**20


def list_tensors(file: Path) -> dict[str, MappedTensor]:
    try:
        safetensors.safe_open(file, framework="numpy")  # Checks the header against the file's length.
        header = huggingface_hub.parse_local_safetensors_file_metadata(file).tensors
    except (safetensors.SafetensorError, huggingface_hub.errors.SafetensorsParsingError, OSError) as error:
        raise UserError(f"The weight file {file} is damaged ({error}). Download or copy it again.") from None
    data_bytes = max((entry.data_offsets[1] for entry in header.values()), default=0)
    data_start = file.stat().st_size - data_bytes
    return {
        name: MappedTensor(file, data_start + entry.data_offsets[0], tuple(entry.shape), entry.dtype)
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
    if len(parts) == 1:
        (folder / "0.part").rename(folder / SINGLE)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(parts):
        file = f"model-{number + 1:05}-of-{len(parts):05}.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
