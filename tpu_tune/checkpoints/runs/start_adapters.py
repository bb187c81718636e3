"""`start/` in a run's folder: the adapters that a model in memory had when the run began.

As `--model`, that folder opens as the run's model before its first step.
"""

import numpy as np
import safetensors
import safetensors.numpy

from tpu_tune.checkpoints.live_weights import LiveWeights
from tpu_tune.checkpoints.runs.run_folder import RunFolder
from tpu_tune.errors import UserError

_FILE = "adapters.safetensors"


def are_in(run: RunFolder) -> bool:
    return (run.start_adapters / _FILE).is_file()


def run_of(name: str) -> RunFolder | None:
    """The run whose starting adapters `name` is the folder of, if it is one."""
    parent, _, last = name.rstrip("/").rpartition("/")
    if last != RunFolder.START_ADAPTERS:
        return None
    run = RunFolder(parent or ".")
    return run if are_in(run) else None


def keep(adapters: LiveWeights, run: RunFolder) -> None:
    arrays = {path: np.asarray(array) for path, array in adapters.arrays.items()}
    (run.start_adapters / _FILE).write(safetensors.numpy.save(arrays))


def read(run: RunFolder, digest: str | None) -> LiveWeights:
    """`digest` is the one in the run's record."""
    file = run.start_adapters / _FILE
    try:
        adapters = LiveWeights(safetensors.numpy.load(file.read() or b""))
    except safetensors.SafetensorError:
        adapters = LiveWeights({})
    if adapters.digest() != digest:
        raise UserError(f"{file} does not hold the adapters that the run started from. Copy the run again.")
    return adapters
