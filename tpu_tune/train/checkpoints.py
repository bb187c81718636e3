"""Orbax checkpoints of the train state, in `DIR/checkpoints/STEP`. Weights are stored by their path."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from tpu_tune.errors import UserError
from tpu_tune.folders import link_tree
from tpu_tune.model.spec import Weight
from tpu_tune.train.optimizer import TrainState

_KEPT = 3
_CHUNK_BYTES = 2**26
"""Stacks are cut between blocks, so that an export reads a few at a time."""


@dataclass(frozen=True)
class Checkpoint:
    run: Path
    step: int

    def restore(self, like: TrainState) -> TrainState:
        """The state, read straight into the shards of `like`, which may be on any mesh."""
        target = like._asdict()
        request = ocp.args.PyTreeRestore(
            target, restore_args=ocp.checkpoint_utils.construct_restore_args(target)
        )
        with self._explained(), contextlib.closing(ocp.PyTreeCheckpointer()) as reader:
            return TrainState(**reader.restore(self._folder / "state", args=request))

    def read(self, weight: Weight) -> Iterator[np.ndarray]:
        """One weight on the host, block by block. Only one chunk's blocks are held at a time."""
        store = {
            "driver": "ocdbt",
            "base": {"driver": "file", "path": f"{self._folder}/state/"},
            "path": f"weights.{weight.path}",
        }
        with self._explained():
            array: Any = tensorstore.open({"driver": "zarr", "kvstore": store}, read=True).result()
            if not weight.stacked:
                yield array.read().result()
                return
            count = array.chunk_layout.read_chunk.shape[0]
            for first in range(0, array.shape[0], count):
                yield from array[first : min(first + count, array.shape[0])].read().result()

    def copy_to(self, run: Path) -> None:
        """Makes this the one checkpoint of `run`."""
        shutil.rmtree(run, ignore_errors=True)
        link_tree(self._folder, Checkpoint(run, self.step)._folder)

    @property
    def _folder(self) -> Path:
        return self.run / "checkpoints" / str(self.step)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax wraps what it meets in bare Exceptions.
            raise UserError(
                f"Cannot read the checkpoint {self._folder}: {str(error)[:200]}. Copy it again, or remove "
                "that folder to go back to the checkpoint before it."
            ) from None


def saved_steps(run: Path) -> list[int]:
    """Orbax gives a folder its bare number only once it is complete."""
    return sorted(int(folder.name) for folder in (run / "checkpoints").glob("*") if folder.name.isdecimal())


def find_checkpoint(run: Path, step: int | None) -> Checkpoint:
    """The checkpoint of `step`, or else the last."""
    steps = saved_steps(run)
    if not steps:
        raise UserError(f"The run {run} has no checkpoint yet. Run its train command to the end.")
    if step is not None and step not in steps:
        raise UserError(
            f"The run {run} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}."
        )
    return Checkpoint(run, step or steps[-1])


@contextlib.contextmanager
def saver(run: Path) -> Iterator[Callable[[int, TrainState], None]]:
    """Gives `save(step, state)`, which writes in the background. Leaving waits for the last write."""
    options = ocp.CheckpointManagerOptions(max_to_keep=_KEPT, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(run / "checkpoints", options=options) as manager:

        def save(step: int, state: TrainState) -> None:
            tree = state._asdict()
            chunks = jax.tree.map(
                lambda a: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=(0,)[: a.ndim]), tree
            )
            manager.save(
                step, args=ocp.args.Composite(state=ocp.args.PyTreeSave(tree, save_args=chunks)), force=True
            )

        yield save
