"""Finds and reads a run's checkpoints, in `DIR/checkpoints/STEP`. docs/runs.md gives the format."""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore

from tpu_tune.checkpoints.runs import damage
from tpu_tune.checkpoints.runs.state import (
    Shards,
    TrainState,
    bit_sum,
    by_name,
    device_checksums,
    host_checksums,
    on_host,
)
from tpu_tune.errors import UserError
from tpu_tune.model.weight import Weight
from tpu_tune.storage import buckets
from tpu_tune.storage.folders import key_of
from tpu_tune.storage.places import Place

_COMMITTED = "commit_success.txt"
"""A bucket cannot rename a folder, so there Orbax marks a whole checkpoint with this file."""

_EXPERT_LOAD = "expert_load"


@dataclass(frozen=True)
class Checkpoint:
    """Read with tensorstore: Orbax restores only whole arrays, and `read` must hold only a few layers."""

    run: Place
    step: int
    use_ema: bool = False
    """Whether `read` gives the averaged weights."""

    @property
    def folder(self) -> Place:
        return self.run / "checkpoints" / self.step

    def facts(self) -> dict[str, Any]:
        """The JSON saved beside the state: `checksums`, the fixed `settings`, the placement of `experts`."""
        with damage.explained(self.folder):
            stored = (self.folder / "facts/metadata").read()
        if stored is None:
            raise damage.damaged(self.folder, "facts/metadata is missing")
        try:
            return dict(json.loads(stored))
        except (ValueError, TypeError):
            raise damage.damaged(self.folder, "facts/metadata is cut or garbled") from None

    def digest(self) -> str:
        """It does not depend on the checkpoint's path."""
        return key_of(self.facts().get("checksums"))

    @property
    def computed_in(self) -> str | None:
        """The type to which every step rounded the weights, to nearest. No step saw their average."""
        return None if self.use_ema else self.facts().get("settings", {}).get("dtype")

    def restore(self, like: TrainState) -> TrainState:
        """The state on the mesh of `like`, whichever it was saved from. A host reads only its own shards."""
        with damage.reading_together():
            facts = self.facts()
            arrays = {
                name: self._read_to_devices(name, target)
                for name, target in by_name(like).items()
                if name != _EXPERT_LOAD or _EXPERT_LOAD in self._names
            }
        for name, total in device_checksums(arrays).items():
            self._verify(facts, name, total)
        weights, mu, nu = (
            {path: arrays[f"{part}.{path}"] for path in getattr(like, part)}
            for part in ("weights", "mu", "nu")
        )
        optimizer = like.optimizer and {
            field: {path: arrays[f"optimizer.{field}.{path}"] for path in by_path}
            for field, by_path in like.optimizer.items()
        }
        load = arrays.get(_EXPERT_LOAD)
        if load is None and like.expert_load is not None:  # The format makes it optional.
            load = jnp.zeros_like(like.expert_load, device=like.expert_load.sharding)
        return TrainState(arrays["step"], weights, mu, nu, load, optimizer)

    def restore_average(self, like: Mapping[str, Any]) -> dict[str, jax.Array]:
        """The moving average of the weights, sharded as `like` but in host memory."""
        with damage.reading_together():
            facts = self.facts()
            arrays = {path: on_host(self._read_shards(f"ema.{path}", a), a) for path, a in like.items()}
        for path, total in host_checksums(arrays).items():
            self._verify(facts, f"ema.{path}", total)
        return arrays

    def read(self, weight: Weight) -> Iterator[np.ndarray]:
        """One weight on the host, layer by layer. Only one chunk's layers are held at a time."""
        part = "ema" if self.use_ema else "weights"
        name = f"{part}.{weight.path}"
        facts, total = self.facts(), 0
        with damage.explained(self.folder):
            array = self._open(name)
            size = array.shape[0]
            count = array.chunk_layout.read_chunk.shape[0] if weight.stacked else size
            for first in range(0, size, count):
                chunk = array[first : min(first + count, size)].read().result()
                total += int(bit_sum(chunk))
                if first + count >= size:  # Before the last yield: a caller may not ask for more.
                    self._verify(facts, name, total % 2**32)
                yield from chunk if weight.stacked else [chunk]

    def holds(self, path: str) -> bool:
        """Whether it has the weight at `path`."""
        return f"weights.{path}" in self._names

    def copy_to(self, run: Place) -> None:
        target = Checkpoint(run, self.step).folder
        self.folder.copy_to(target, last=[_COMMITTED])
        if not target.path:
            (target / _COMMITTED).write(b"")

    def remove(self) -> None:
        """Renames or unmarks the checkpoint first, so a kill leaves none with files missing."""
        if not self.folder.path:
            (self.folder / _COMMITTED).remove()
            self.folder.remove()
            return
        leaving = Place(f"{self.folder}.removing")
        leaving.remove()
        self.folder.path.rename(leaving.name)
        leaving.remove()

    def set_aside(self) -> None:
        """Keeps the files of a damaged one as `STEP.damaged`, or under a number if that name is taken."""
        taken = (self.run / "checkpoints").children()
        name, number = f"{self.step}.damaged", 1
        while name in taken:
            number += 1
            name = f"{self.step}.damaged-{number}"
        aside = self.run / "checkpoints" / name
        if self.folder.path:
            self.folder.path.rename(aside.name)
            return
        self.folder.copy_to(aside)  # A bucket cannot rename a folder.
        self.remove()

    def _kvstore(self) -> dict[str, Any]:
        base = {"driver": "file", "path": f"{self.folder}/state/"}
        if not self.folder.path:
            bucket, _, path = base["path"].removeprefix(buckets.PREFIX).partition("/")
            base = {"driver": "gcs", "bucket": bucket, "path": path}
        return {"driver": "ocdbt", "base": base}

    @functools.cached_property
    def _names(self) -> set[str]:
        """The arrays' names, from tensorstore's index. Unlike Orbax's metadata, that has a checksum."""
        with damage.explained(self.folder):
            keys = tensorstore.KvStore.open(self._kvstore()).result().list().result()
        if not keys:
            raise damage.damaged(self.folder, "state/manifest.ocdbt is missing")
        return {key.decode().rpartition("/")[0] for key in keys}

    def _open(self, name: str) -> Any:
        if name not in self._names:
            raise self._mismatch(f"it holds no {name}")
        store = self._kvstore() | {"path": name}
        return tensorstore.open({"driver": "zarr", "kvstore": store}, read=True).result()

    def _read_shards(self, name: str, like: jax.ShapeDtypeStruct) -> Shards:
        with damage.explained(self.folder):
            array = self._open(name)
            if (array.shape, array.dtype.numpy_dtype) != (like.shape, like.dtype):
                raise self._mismatch(
                    f"{name} is {array.dtype.name}{array.shape}, not {like.dtype}{like.shape}"
                )
            indices: Any = like.sharding.addressable_devices_indices_map(like.shape).values()
            distinct = {str(index): index for index in indices}
            reads = {key: array[index].read() for key, index in distinct.items()}
            return {key: read.result() for key, read in reads.items()}

    def _read_to_devices(self, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        shards = self._read_shards(name, like)
        devices: Any = like.sharding.addressable_devices_indices_map(like.shape)
        # Copied, since a CPU device would share the memory, and the step could then not donate it.
        parts = [jnp.array(shards[str(index)], device=device) for device, index in devices.items()]
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, parts)

    def _verify(self, facts: dict[str, Any], name: str, total: int) -> None:
        if facts.get("checksums", {}).get(name) != total:
            raise damage.damaged(self.folder, f"{name} does not match its checksum")

    def _mismatch(self, difference: str) -> UserError:
        return UserError(
            f"The checkpoint {self.folder} does not fit the run's model: {difference}. Undo any change to "
            "the run's config.yaml or to the model's config.json."
        )


def saved_steps(run: Place) -> list[int]:
    """The steps whose checkpoints are whole. On a disk, Orbax renames a folder to its step once it is."""
    numbers = sorted(int(name) for name in (run / "checkpoints").children() if name.isdecimal())
    if run.path:
        return numbers
    return [n for n in numbers if (Checkpoint(run, n).folder / _COMMITTED).read() is not None]


def find_checkpoint(run: Place, step: int | None) -> Checkpoint:
    """The checkpoint of `step`, or else the last."""
    steps = saved_steps(run)
    if not steps:
        raise UserError(f"The run {run} has no checkpoint yet. Run its train command to the end.")
    if step is not None and step not in steps:
        raise UserError(
            f"The run {run} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}."
        )
    return Checkpoint(run, step or steps[-1])
