"""Short training runs for tests. They share shapes, and so compiled programs."""

import jax
import numpy as np

import tpu_tune
from tpu_tune.config.parsing import as_flags
from tpu_tune.train.callbacks.progress import Progress

SMALL = {"seq_len": 32, "batch_size": 8, "simulate": 1, "learning_rate": 1e-2}


def train(model, data, output, **settings):
    return tpu_tune.finetune(model=model, data=data, output=output, **(SMALL | settings))


def losses(run):
    return [line["loss"] for line in run.metrics]


def weights(model):
    return {variable.path: variable.value for variable in model.weights}


def flags(model, data, output, **settings):
    return as_flags(SMALL | {"model": model, "data": data, "output": output} | settings)


def saved(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def stored_weights(run):
    """The last checkpoint's, as Orbax reads them."""
    import orbax.checkpoint as ocp

    last = run / "checkpoints" / max(filter(str.isdecimal, saved(run)), key=int) / "state"
    reader = ocp.PyTreeCheckpointer()
    as_numpy = jax.tree.map(
        lambda _: ocp.RestoreArgs(restore_type=np.ndarray), reader.metadata(last).item_metadata.tree
    )
    return reader.restore(last, restore_args=as_numpy)["weights"]


def after_step(monkeypatch, step, action):
    """Calls `action` once that step's results are in."""
    update = Progress.on_metrics
    monkeypatch.setattr(
        Progress, "on_metrics", lambda self, m: (update(self, m), m["step"] == step and action())
    )
