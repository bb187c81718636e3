"""Keras's HDF5 weight files: read as mapped arrays, and written a tensor at a time."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tpu_tune.checkpoints.formats.mapped_tensors import MappedTensor
from tpu_tune.errors import UserError
from tpu_tune.storage.files import write_json

SINGLE = "model.weights.h5"
INDEX = "model.weights.json"

_TYPES = {"<f4": "F32", "<f2": "F16"}
_FILE_BYTES = 10 * 2**30


def list_tensors(file: Path) -> dict[str, MappedTensor]:
    found = {}

    def note(name: str, node: Any) -> None:
        if not isinstance(node, h5py.Dataset):
            return
        if (offset := node.id.get_offset()) is None:  # Compressed, empty, or kept in another file.
            raise UserError(
                f"{file} does not hold {name} as Keras writes it. Save the preset again with KerasHub."
            )
        is_bfloat16 = str(node.attrs.get("dtype")) == "bfloat16" and node.dtype.itemsize == 2
        kind = "BF16" if is_bfloat16 else _TYPES.get(node.dtype.str, node.dtype.name)
        found[name.replace("_layer_checkpoint_dependencies", "layers")] = MappedTensor(
            file, offset, node.shape, kind
        )

    try:
        with h5py.File(file, "r", locking=False) as stored:
            stored.visititems(note)  # It follows no link to another file.
    except (OSError, RuntimeError, KeyError) as error:
        raise UserError(f"The weight file {file} is damaged ({error}). Download or copy it again.") from None
    return found


def write_model(
    folder: Path, tensors: Iterable[tuple[str, np.ndarray]], file_bytes: int = _FILE_BYTES
) -> None:
    """Writes one file, or several and their index."""
    files: list[str] = []
    weight_map: dict[str, list[str]] = {}
    total = in_file = 0
    with contextlib.ExitStack() as open_files:
        for name, tensor in tensors:
            if not files or in_file + tensor.nbytes > file_bytes:
                open_files.close()
                files.append(f"model_{len(files):05}.weights.h5")
                # Through Python's own file, a full disk is an OSError and leaves HDF5 in order.
                stream = open_files.enter_context((folder / files[-1]).open("w+b"))
                file = open_files.enter_context(h5py.File(stream, "w"))
                in_file = 0
            dataset = file.create_dataset(name, data=tensor)
            if tensor.dtype.name == "bfloat16":
                dataset.attrs["dtype"] = "bfloat16"
            group_files = weight_map.setdefault(dataset.parent.name, [])
            if files[-1] not in group_files:
                group_files.append(files[-1])
            total += tensor.nbytes
            in_file += tensor.nbytes
    if len(files) == 1:
        (folder / files[0]).rename(folder / SINGLE)
    else:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
