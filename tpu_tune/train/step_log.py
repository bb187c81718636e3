"""Collects each step's results on another thread, and writes them in order."""

import collections
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from tpu_tune.console.display import warn
from tpu_tune.errors import UserError
from tpu_tune.train.migration import Migration

Metrics = dict[str, Any]

_MOST_SKIPPED = 5


class StepLog:
    def __init__(
        self, readers: Sequence[Callable[[Metrics], None]], watcher: ThreadPoolExecutor, migration: Migration
    ) -> None:
        """Each of the `readers` gets every step's line."""
        self._readers, self._watcher, self._migration = readers, watcher, migration
        self._pending: collections.deque[Future[Metrics]] = collections.deque()
        self._last_end = 0.0
        self.step_seconds = 0.0
        self.skipped = 0
        """How many steps in a row, up to the last one written, were not finite."""

    def expect(self, step: int, results: Metrics, queued_at: float, facts: Metrics) -> None:
        def wait() -> Metrics:
            arrays = jax.device_get(results)
            values: Metrics = {name: float(array) for name, array in arrays.items() if not array.ndim}
            if "expert_load" in arrays:
                values |= self._migration.observe(step, arrays["expert_load"])
            started, self._last_end = max(queued_at, self._last_end), time.perf_counter()
            self.step_seconds = self._last_end - started
            return {"step": step, **values, "seconds": self.step_seconds, **facts}

        self._pending.append(self._watcher.submit(wait))

    def add_to_last(self, name: str, measure: Callable[[], float]) -> float:
        """Once the newest step has ended, adds what `measure` gives to its line."""
        line = self._pending[-1].result()
        line[name] = measure()
        return line[name]

    def catch_up(self, leave: int = 0) -> None:
        while len(self._pending) > leave:
            metrics = self._pending.popleft().result()
            is_finite = math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"])
            self.skipped = 0 if is_finite else self.skipped + 1
            for reader in self._readers:
                reader(metrics if is_finite else metrics | {"skipped": True})
            if self.skipped >= _MOST_SKIPPED:
                raise UserError(
                    f"The loss or its gradient is not finite at step {metrics['step']}, nor was it in the "
                    f"{_MOST_SKIPPED - 1} steps before. None of them changed the weights. Start a new run, "
                    "from the model or from an earlier --checkpoint of this one, with a lower "
                    "--learning-rate, more --warmup-steps or --dtype float32."
                )
            if not is_finite:
                warn(
                    f"the loss or its gradient is not finite at step {metrics['step']}, so it changed no "
                    "weight."
                )
