"""Evaluates on held-out data before the first step, every few steps and after the last."""

import contextlib
import math
import time

from tpu_tune.console.display import say
from tpu_tune.data.batching.batches import Batches
from tpu_tune.train.batch_source import eval_batches
from tpu_tune.train.evaluation import evaluate_batches
from tpu_tune.train.loop import Callback, Loop
from tpu_tune.train.step_log import Metrics


class Evaluation(Callback):
    def __init__(self, held_out: Batches, every: int | None, eval_losses: dict[int, float]) -> None:
        """Each new lowest loss is added to `eval_losses` under its step, and asks for a checkpoint."""
        self._held_out, self._every, self._eval_losses = held_out, every, eval_losses
        self._unlogged: dict[int, Metrics] = {}
        self._seconds = 0.0

    def running(self, loop: Loop) -> contextlib.AbstractContextManager[object]:
        if loop.step == 0:
            loss = self._evaluate(loop, "initial_eval_", log_at=1)
            say(f"Held-out loss before training: {loss:.4f}")
        return contextlib.nullcontext()

    def after_step(self, loop: Loop) -> None:
        is_due = bool(self._every and loop.step % self._every == 0)
        if not (is_due or loop.is_finished):
            return
        loop.log.wait_for_newest()
        loss = self._evaluate(loop, "eval_", log_at=loop.step)
        if loss < min(self._eval_losses.values(), default=math.inf):
            self._eval_losses[loop.step] = loss
            loop.should_save = True
        loop.log.flush()

    def more_metrics(self, step: int, results: Metrics) -> Metrics:
        return self._unlogged.pop(step, {})

    def seconds_to_stop(self) -> float:
        return self._seconds

    def _evaluate(self, loop: Loop, prefix: str, log_at: int) -> float:
        """Returns the loss, and keeps all metrics for the line of step `log_at`."""
        job, started = loop.job, time.monotonic()
        batches = eval_batches(self._held_out, job.execution.mesh)
        result = evaluate_batches(job.objective, job.model_config, job.for_inference, loop.params, batches)
        self._seconds = time.monotonic() - started
        line = self._unlogged.setdefault(log_at, {})
        line.update({prefix + name: value for name, value in result.metrics.items()})
        return result.metrics["loss"]
