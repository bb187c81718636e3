"""Orbax checkpoints of the train state, in `DIR/checkpoints/STEP`. Weights are stored by their path."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

from tpu_tune.errors import UserError
from tpu_tune.train.optimizer import TrainState

_KEPT = 3


@dataclass(frozen=True)
class Checkpoint:
    run: Path
    step: int

    def restore(self, like: TrainState) -> TrainState:
        """The state, read straight into the shards of `like`, which may be on any mesh."""
        target = like._asdict()
        return TrainState(**self._read(target, ocp.checkpoint_utils.construct_restore_args(target)))

    def read_weight(self, path: str) -> np.ndarray:
        """One weight on the host."""
        how = {"weights": {path: ocp.RestoreArgs(restore_type=np.ndarray)}}
        return self._read({"weights": {path: 0}}, how)["weights"][path]

    def copy_to(self, run: Path) -> None:
        """Makes this the one checkpoint of `run`. Hard links, where they work, take no more space."""

        def link_or_copy(source: str, target: str) -> None:
            try:
                os.link(source, target)
            except OSError:
                shutil.copyfile(source, target)

        shutil.rmtree(run, ignore_errors=True)
        try:
            shutil.copytree(self._folder, Checkpoint(run, self.step)._folder, copy_function=link_or_copy)
        except OSError as error:
            raise UserError(
                f"Cannot copy {self._folder} to {run}: {str(error)[:200]}. Free some space."
            ) from None

    @property
    def _folder(self) -> Path:
        return self.run / "checkpoints" / str(self.step)

    def _read(self, target: dict[str, Any], how: dict[str, Any]) -> dict[str, Any]:
        folder = self._folder
        request = ocp.args.PyTreeRestore(target, restore_args=how, partial_restore=True)
        try:
            with contextlib.closing(ocp.PyTreeCheckpointer()) as reader:
                return reader.restore(folder / "state", args=request)
        except Exception as error:  # Orbax wraps what it meets in bare Exceptions.
            raise UserError(
                f"Cannot read the checkpoint {folder}: {str(error)[:200]}. Copy it again, or remove that "
                "folder to go back to the checkpoint before it."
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
            manager.save(
                step, args=ocp.args.Composite(state=ocp.args.PyTreeSave(state._asdict())), force=True
            )

        yield save
