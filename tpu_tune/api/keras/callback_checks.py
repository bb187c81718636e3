"""Refuses, before a run starts, the Keras callbacks that could not do their job in it."""

from collections.abc import Collection, Sequence
from typing import Any

import keras

from tpu_tune.console.display import warn
from tpu_tune.errors import UserError, brief, suggest
from tpu_tune.sharding import hosts

_RATE = "Set --schedule, or give --optimizer an optax transformation with a schedule of its own."
_RESUME = "The run saves its own checkpoints, and the same call again resumes."
_OUR_WAY = {
    "BackupAndRestore": _RESUME,
    "OrbaxCheckpoint": _RESUME,
    "LearningRateScheduler": _RATE,
    "ReduceLROnPlateau": _RATE,
    "ProgbarLogger": "The run shows its own progress.",
    "SwapEMAWeights": "Set --ema, and load the run with --use-ema.",
    "TensorBoard": "Set --trackers tensorboard.",
}
"""By the name of a class in `keras.callbacks`."""

MONITORS = (keras.callbacks.EarlyStopping, keras.callbacks.ModelCheckpoint)


def listed_callbacks(given: Any) -> list[keras.callbacks.Callback]:
    if isinstance(given, keras.callbacks.CallbackList):
        given = given.callbacks
    callbacks = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for callback in callbacks:
        _require_usable(callback)
    return callbacks


def has_hook(callback: keras.callbacks.Callback, *names: str) -> bool:
    """Whether it does anything in one of these hooks."""
    functions = ((getattr(callback, name), getattr(keras.callbacks.Callback, name)) for name in names)
    return any(getattr(own, "__func__", own) is not empty for own, empty in functions)


def _require_usable(callback: Any) -> None:
    name = type(callback).__name__
    if not isinstance(callback, keras.callbacks.Callback):
        fix = "Subclass keras.callbacks.Callback, or wrap a function in keras.callbacks.LambdaCallback."
        if isinstance(callback, type) and issubclass(callback, keras.callbacks.Callback):
            fix = f"Give an instance: {callback.__name__}()."
        raise UserError(f"{brief(callback)} in `callbacks` is not a Keras callback. {fix}")
    for kind, our_way in _OUR_WAY.items():
        if isinstance(callback, getattr(keras.callbacks, kind, ())):
            raise UserError(f"finetune cannot run Keras's {kind}. {our_way}")
    if has_hook(callback, "on_test_batch_begin", "on_test_batch_end"):
        raise UserError(
            f"{name} has a hook for each batch of an evaluation, which finetune never calls. Use on_test_end."
        )


def check_callbacks(
    callbacks: Sequence[keras.callbacks.Callback], logged: Collection[str], epochs: int
) -> None:
    """`logged` are the keys of an epoch's logs."""
    may_have_more = False
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.ModelCheckpoint) and hosts.count() > 1:
            raise UserError(f"ModelCheckpoint cannot write one file from several hosts. {_RESUME}")
        if not may_have_more:
            require_monitored(callback, logged)
        is_monitor = isinstance(callback, MONITORS)
        if is_monitor and callback.mode == "auto" and callback.monitor.removeprefix("val_") != "loss":
            raise UserError(
                f"{type(callback).__name__} cannot tell which way '{callback.monitor}' gets better. Give it "
                "mode='max' or mode='min'."
            )
        is_early_stopping = isinstance(callback, keras.callbacks.EarlyStopping)
        if is_early_stopping and epochs <= callback.start_from_epoch + max(callback.patience, 1) + 1:
            warn(
                f"EarlyStopping sees only {epochs} epoch(s), too few to stop the run before its end. "
                "With --eval-every, each evaluation counts as one."
            )
        is_keras_own = type(callback).__module__.startswith("keras.")
        may_have_more |= not is_keras_own or isinstance(callback, keras.callbacks.LambdaCallback)


def require_monitored(callback: keras.callbacks.Callback, logged: Collection[str]) -> None:
    """Keras would only warn, in every epoch."""
    is_monitoring = isinstance(callback, MONITORS) and getattr(callback, "save_best_only", True)
    if not is_monitoring or callback.monitor in logged:
        return
    fix = suggest(callback.monitor, logged)
    if callback.monitor.startswith(("val_", "eval_")) and "val_loss" not in logged:
        fix = "Add --eval-data or --eval-split."
    raise UserError(
        f"{type(callback).__name__} monitors '{callback.monitor}', which the run does not log. {fix}"
    )
