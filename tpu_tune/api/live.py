"""Tells whether a run or a model that a function is given stands for a folder, or for weights in memory."""

from collections.abc import Mapping
from typing import Any

from tpu_tune.api.keras.saving import is_keras_file
from tpu_tune.checkpoints.live_model import LiveModel
from tpu_tune.config.parsing import flag
from tpu_tune.errors import UserError


def is_run(value: Any) -> bool:
    """By its method, since a run itself calls the functions that ask this."""
    return hasattr(value, "unsaved_model")


def is_model(value: Any) -> bool:
    """Whether it is our `CausalLM`."""
    return hasattr(value, "snapshot")


def refuse_keras_file(name: Any) -> None:
    if is_keras_file(name):
        raise UserError(f"Only tpu_tune.load opens a .keras file. Load {name}, and give that model instead.")


def live_model(model: Any) -> LiveModel:
    """Of a `CausalLM`."""
    origin, model_config, arrays = model.snapshot()
    return LiveModel(origin, model_config, arrays, model.execution)


def folder_or_live(model: Any, settings: Mapping[str, Any]) -> tuple[Any, LiveModel | None]:
    """A run's folder, if that has the weights that are meant. Otherwise those, and the name of their source.

    `model` is a run or a `CausalLM`. With `checkpoint` or `use_ema`, the weights meant are in a folder.
    """
    of_a_folder = [name for name in ("checkpoint", "use_ema") if settings.get(name)]
    if is_run(model):
        live = None if of_a_folder else model.unsaved_model()
    elif of_a_folder:
        raise UserError(
            f"{flag(of_a_folder[0])} picks weights from a run's folder, and this is a model in memory. "
            "Drop it, or give the run."
        )
    else:
        live = live_model(model)
    return (live.origin.source.name, live) if live else (model.path, None)
