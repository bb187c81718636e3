"""Checks that the harness is installed, and keeps it from changing the process or reporting to anyone."""

import contextlib
import importlib
import logging
import os
import random
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np

from tpu_tune.compat.dependencies import installed_version, needs
from tpu_tune.console.display import warn
from tpu_tune.data.tokenization.tokenizer import import_transformers
from tpu_tune.errors import UserError

_INSTALL = "Run: pip install 'tpu-tune[lm-eval]'"


def _refuse_remote_metric(path: str, *_: Any, **__: Any) -> None:
    raise UserError(
        f"A task would download its metric '{path}' from the Hub as code, which tpu-tune never does. Leave "
        "that task out, or export the model and run lm-eval on it."
    )


_CHANGES: dict[str, dict[str, Any]] = {
    "huggingface_hub.constants": {"HF_HUB_DISABLE_TELEMETRY": True},
    "datasets.config": {"HF_UPDATE_DOWNLOAD_COUNTS": False},
    "evaluate": {"load": _refuse_remote_metric},
    "evaluate.config": {"HF_EVALUATE_OFFLINE": True},  # For a task that took hold of `load` earlier.
}
"""What `contained` sets in each module."""


def require_harness() -> None:
    version = installed_version("lm-eval")
    if version is None:
        raise UserError(f"--tasks needs lm-evaluation-harness. {_INSTALL}")
    for need in needs("tpu-tune", "lm-eval"):
        if need.name == "lm-eval" and version not in need.specifier:
            raise UserError(f"--tasks needs {need.name}{need.specifier}, and {version} is here. {_INSTALL}")


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """For all that the harness and its tasks do. Afterwards, the process is as it was."""
    import_transformers()  # Before `evaluate` does, which would print a notice about torch.
    with contextlib.ExitStack() as stack:
        for module, changes in _CHANGES.items():
            stack.enter_context(_changed(vars(importlib.import_module(module)), changes))
        # The harness would fork for its bootstrap, which is not safe beside JAX's threads.
        stack.enter_context(_changed(os.environ, {"DISABLE_MULTIPROC": "1"}))
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.enter_context(_warnings_as_ours())
        stack.enter_context(_seeded())
        yield


@contextlib.contextmanager
def _changed(values: MutableMapping[str, Any], changes: dict[str, Any]) -> Iterator[None]:
    before = {name: values[name] for name in changes if name in values}
    values.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del values[name]
        values.update(before)


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """Some tasks shuffle their choices with the global generators. These seeds are the harness's own."""
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _WarnOnce(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message not in self._seen:
            self._seen.add(message)
            warn(f"lm-eval says: {message}")


@contextlib.contextmanager
def _warnings_as_ours() -> Iterator[None]:
    logger = logging.getLogger("lm_eval")
    with _changed(vars(logger), {"handlers": [_WarnOnce()], "propagate": False}):
        yield
