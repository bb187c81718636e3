"""The one training loop.

The host stays ahead of the devices: one thread prepares the next batch, another waits for results, and
the loop itself only queues steps. It catches up with the devices only to evaluate or to save.
"""

import collections
import contextlib
import math
import shlex
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tpu_tune.data.batches import Batch, Batches
from tpu_tune.display import say
from tpu_tune.errors import UserError
from tpu_tune.model.block import Params
from tpu_tune.train import checkpoints
from tpu_tune.train.evaluation import mean_loss
from tpu_tune.train.migration import Migration, Terms
from tpu_tune.train.optimizer import TrainState
from tpu_tune.train.progress import Progress
from tpu_tune.train.run_folder import RunFolder
from tpu_tune.train.step import Job

Metrics = dict[str, Any]

_STEPS_AHEAD = 2
_TRACED_STEPS = 3


@dataclass(frozen=True)
class Course:
    """What to train on, how fast, and when to stop and look."""

    batches: Batches
    learning_rates: np.ndarray
    """One for each step of the whole run."""
    held_out: Batches | None
    eval_every: int | None
    checkpoint_every: int
    profile: bool
    migration: Terms


def train(
    job: Job,
    step_fn: Callable[..., Any],
    state: TrainState,
    frozen: Params,
    course: Course,
    folder: RunFolder,
) -> Params:
    """Runs the steps that `state` has not had yet, and gives all the weights."""
    migration = Migration(job, frozen, course.migration)
    done, steps = int(state.step), len(course.learning_rates)

    def held_out_loss() -> float:
        assert course.held_out
        return mean_loss(job.spec, job.how, {**migration.frozen, **state.weights}, course.held_out)[0]

    def prepare(step: int) -> tuple[Batch, Metrics]:
        tokens, targets = course.batches.counts(step - 1)
        return job.put(course.batches.batch(step - 1)), {
            "tokens": tokens,
            "target_tokens": targets,
            "learning_rate": float(course.learning_rates[step - 1]),
        }

    first_traced = min(done + 3, steps)  # The first steps are slower than the rest.
    traced = range(first_traced, min(first_traced + _TRACED_STEPS, steps + 1))
    first_line = {}
    if course.held_out and done == 0:
        first_line["initial_eval_loss"] = held_out_loss()
        say(f"Held-out loss before training: {first_line['initial_eval_loss']:.4f}")

    with (
        checkpoints.saver(folder.path) as save,
        Progress(done, steps) as progress,
        ThreadPoolExecutor(1) as feeder,
        ThreadPoolExecutor(1) as watcher,
        contextlib.ExitStack() as tracing,
    ):
        log = _Log(folder, progress, watcher, migration)
        upcoming = feeder.submit(prepare, done + 1)
        for step in range(done + 1, steps + 1):
            batch, facts = upcoming.result()
            upcoming = feeder.submit(prepare, min(step + 1, steps))
            if course.profile and step == traced[0]:
                log.catch_up()
                tracing.enter_context(_trace(folder.path / "profile"))
            queued_at = time.perf_counter()
            state, results = step_fn(state, migration.frozen, batch, course.learning_rates[step - 1])
            log.expect(step, results, queued_at, facts | (first_line if step == 1 else {}))
            if course.profile and step == traced[-1]:
                jax.block_until_ready(results)
                tracing.close()
            if course.held_out and (step == steps or step % (course.eval_every or steps) == 0):
                log.catch_up(leave=1)
                log.add_to_last(lambda: {"eval_loss": held_out_loss()})
                log.catch_up()
            if step == steps or step % course.checkpoint_every == 0:
                log.catch_up()  # A checkpoint is never ahead of its metrics, nor after a non-finite loss.
                state = migration.at_home(state) if step == steps else migration.for_saving(state)
                save(step, state)
                state = migration.after_saving(state)
            if migration.is_due(step):
                log.catch_up()
                state = migration.rebalanced(state, steps - step)
            log.catch_up(leave=_STEPS_AHEAD)
    return {path: migration.frozen[path] for path in frozen} | dict(state.weights)


@contextlib.contextmanager
def _trace(folder: Path) -> Iterator[None]:
    with jax.profiler.trace(folder):
        yield
    say(f"Wrote a trace. To see it: pip install xprof && xprof --logdir {shlex.quote(str(folder))}")


class _Log:
    """Collects each step's results on the watcher's thread, and writes them in order."""

    def __init__(
        self, folder: RunFolder, progress: Progress, watcher: ThreadPoolExecutor, migration: Migration
    ) -> None:
        self._migration = migration
        self._folder, self._progress, self._watcher = folder, progress, watcher
        self._pending: collections.deque[Future[Metrics]] = collections.deque()
        self._last_end = 0.0

    def expect(self, step: int, results: Metrics, queued_at: float, facts: Metrics) -> None:
        def wait() -> Metrics:
            arrays = jax.device_get(results)
            values: Metrics = {name: float(array) for name, array in arrays.items() if not array.ndim}
            if "expert_load" in arrays:
                values |= self._migration.observe(step, arrays["expert_load"])
            started, self._last_end = max(queued_at, self._last_end), time.perf_counter()
            return {"step": step, **values, "seconds": self._last_end - started, **facts}

        self._pending.append(self._watcher.submit(wait))

    def add_to_last(self, measure: Callable[[], Metrics]) -> None:
        """Once the newest step has ended, adds what `measure` gives to its line."""
        self._pending[-1].result().update(measure())

    def catch_up(self, leave: int = 0) -> None:
        while len(self._pending) > leave:
            metrics = self._pending.popleft().result()
            if not (math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"])):
                raise UserError(
                    f"The loss or its gradient is not finite at step {metrics['step']}; no checkpoint was "
                    "written after that. Start a new run with a lower --learning-rate or --dtype float32."
                )
            self._folder.log(metrics)
            self._progress.update(metrics)
