"""Finds and reads a run's checkpoints, in `DIR/checkpoints/STEP`. docs/runs.md gives the format."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore

from tpu_tune import buckets
from tpu_tune.errors import UserError
from tpu_tune.model.spec import Weight
from tpu_tune.places import Place
from tpu_tune.sharding import hosts
from tpu_tune.train import averaging
from tpu_tune.train.bits import bit_sum
from tpu_tune.train.optimizer import TrainState

_COMMITTED = "commit_success.txt"
"""A bucket cannot rename a folder, so there Orbax marks a whole checkpoint with this file."""

_UNREACHABLE = re.compile(
    "UNAUTHENTICATED|PERMISSION_DENIED|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|RESOURCE_EXHAUSTED"
)
DAMAGED = "is damaged"
"""In the message of a checkpoint that was reached, and is not whole. It is the same on every host."""

_LOAD = "expert_load"

_bit_sum = jax.jit(bit_sum)


def by_name(state: TrainState) -> dict[str, Any]:
    parts = {
        f"{part}.{path}": array
        for part in ("weights", "mu", "nu")
        for path, array in getattr(state, part).items()
    }
    load = {} if state.expert_load is None else {_LOAD: state.expert_load}
    return {"step": state.step, **parts, **load}


def checksums(state: TrainState) -> dict[str, int]:
    """The sum of each array's bit patterns, which is the same on any mesh."""
    return {name: _checksum(array) for name, array in by_name(state).items()}


def _checksum(array: jax.Array) -> int:
    # Each is waited for, since CPU devices deadlock when dozens of programs with collectives are queued.
    return int(_bit_sum(array))


@dataclass(frozen=True)
class Checkpoint:
    run: Place
    step: int
    use_ema: bool = False
    """Whether `read` gives the averaged weights."""

    @property
    def folder(self) -> Place:
        return self.run / "checkpoints" / self.step

    def facts(self) -> dict[str, Any]:
        """What was saved beside the state, if anything was."""
        with self._explained():
            return dict(json.loads((self.folder / "facts/metadata").read() or "{}"))

    def restore(self, like: TrainState) -> TrainState:
        """The state on the mesh of `like`, whichever it was saved from. A host reads only its own shards."""
        with hosts.together():
            facts = self.facts()
            arrays = {
                name: self._sharded(name, target)
                for name, target in by_name(like).items()
                if name != _LOAD or self._holds(_LOAD)
            }
        for name, array in arrays.items():
            self._verify(facts, name, _checksum(array))
        parts = (
            {path: arrays[f"{part}.{path}"] for path in like.weights} for part in ("weights", "mu", "nu")
        )
        load = arrays.get(_LOAD)
        if load is None and like.expert_load is not None:  # The format makes it optional.
            load = jnp.zeros_like(like.expert_load, device=like.expert_load.sharding)
        return TrainState(arrays["step"], *parts)._replace(expert_load=load)

    def restore_average(self, like: Mapping[str, Any]) -> dict[str, jax.Array]:
        """In host memory."""
        with hosts.together():
            facts = self.facts()
            arrays = {path: averaging.on_host(self._shards(f"ema.{path}", a), a) for path, a in like.items()}
        for path, total in averaging.checksums(arrays).items():
            self._verify(facts, f"ema.{path}", total)
        return arrays

    def read(self, weight: Weight) -> Iterator[np.ndarray]:
        """One weight on the host, block by block. Only one chunk's blocks are held at a time."""
        name, total, facts = f"{'ema' if self.use_ema else 'weights'}.{weight.path}", 0, self.facts()
        with self._explained():
            array = self._open(name)
            size = array.shape[0]
            count = array.chunk_layout.read_chunk.shape[0] if weight.stacked else size
            for first in range(0, size, count):
                chunk = array[first : min(first + count, size)].read().result()
                total += int(bit_sum(chunk))
                if first + count >= size:
                    self._verify(facts, name, total % 2**32)
                yield from chunk if weight.stacked else [chunk]

    def copy_to(self, run: Place) -> None:
        target = Checkpoint(run, self.step).folder
        self.folder.copy_to(target, last=[_COMMITTED])
        if not target.path:
            (target / _COMMITTED).write(b"")

    def withdraw(self, label: str) -> Place:
        """In one step, makes this no longer a checkpoint. Gives where its files then lie."""
        if not self.folder.path:
            (self.folder / _COMMITTED).remove()
            return self.folder
        (aside := Place(f"{self.folder}.{label}")).remove()
        self.folder.path.rename(aside.name)
        return aside

    def _store(self) -> dict[str, Any]:
        base = {"driver": "file", "path": f"{self.folder}/state/"}
        if not self.folder.path:
            bucket, _, path = base["path"].removeprefix(buckets.PREFIX).partition("/")
            base = {"driver": "gcs", "bucket": bucket, "path": path}
        return {"driver": "ocdbt", "base": base}

    def _holds(self, name: str) -> bool:
        with self._explained():
            store = tensorstore.KvStore.open(self._store()).result()
            return bool(store.read(f"{name}/.zarray").result().state == "value")

    def _open(self, name: str) -> Any:
        store = self._store() | {"path": name}
        return tensorstore.open({"driver": "zarr", "kvstore": store}, read=True).result()

    def _shards(self, name: str, like: jax.ShapeDtypeStruct) -> averaging.Shards:
        with self._explained():
            array = self._open(name)
            if (array.shape, array.dtype.numpy_dtype) != (like.shape, like.dtype):
                raise ValueError(f"{name} is {array.dtype.name}{array.shape}, not {like.dtype}{like.shape}")
            indices: Any = like.sharding.addressable_devices_indices_map(like.shape).values()
            reads = {key: array[index].read() for key, index in {str(i): i for i in indices}.items()}
            return {key: read.result() for key, read in reads.items()}

    def _sharded(self, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        shards = self._shards(name, like)
        devices: Any = like.sharding.addressable_devices_indices_map(like.shape)
        # Copied, since a CPU device would share the memory, and the step could then not take it over.
        parts = [jnp.array(shards[str(index)], device=device) for device, index in devices.items()]
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, parts)

    def _verify(self, facts: dict[str, Any], name: str, total: int) -> None:
        with self._explained():
            if facts.get("checksums", {}).get(name, total) != total:
                raise ValueError(f"{name} does not match its checksum")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except (ValueError, OSError, TypeError) as error:
            if isinstance(error, OSError) or _UNREACHABLE.search(str(error)):
                raise UserError(
                    f"Cannot read the checkpoint {self.folder}: {str(error)[:200]}. Check the access, and "
                    "try again."
                ) from None
            raise UserError(
                f"The checkpoint {self.folder} {DAMAGED}: {str(error)[:200]}. Copy it again, or name an "
                "earlier step with --checkpoint."
            ) from None


def saved_steps(run: Place) -> list[int]:
    """Locally, Orbax gives a folder its bare number only once it is whole."""
    numbers = sorted(int(name) for name in (run / "checkpoints").children() if name.isdecimal())
    return [n for n in numbers if run.path or (Checkpoint(run, n).folder / _COMMITTED).read() is not None]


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
