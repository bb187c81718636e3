"""The one training loop.

The host stays ahead of the devices: one thread prepares the next batch, another waits for results, and
the loop itself only queues steps. It catches up with the devices only to evaluate or to save.
"""

import contextlib
import math
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_tune.checkpoints.runs.metrics_file import MetricsFile
from tpu_tune.checkpoints.runs.run_folder import RunFolder
from tpu_tune.checkpoints.runs.saving import Saver
from tpu_tune.checkpoints.runs.state import TrainState
from tpu_tune.config.settings import TrainSettings
from tpu_tune.console.display import say
from tpu_tune.data.batching.batches import Batch, Batches
from tpu_tune.data.batching.load_balancing import attention_work, balance_rows
from tpu_tune.model.block import Params
from tpu_tune.sharding import hosts
from tpu_tune.sharding.devices import peak_memory
from tpu_tune.sharding.mesh import row_shards
from tpu_tune.storage.places import Place
from tpu_tune.train import restacking
from tpu_tune.train.averaging import Average
from tpu_tune.train.evaluation import mean_loss
from tpu_tune.train.migration import Migration
from tpu_tune.train.progress import Progress
from tpu_tune.train.resume import fixed_settings
from tpu_tune.train.step import Job
from tpu_tune.train.step_log import Metrics, StepLog
from tpu_tune.train.stopping import Watch, Wish
from tpu_tune.train.trackers import tracking

_STEPS_AHEAD = 2
_TRACED_STEPS = 3


@dataclass(frozen=True)
class Course:
    """What to train on, how fast, and when to stop and look."""

    settings: TrainSettings
    batches: Batches
    learning_rates: np.ndarray
    """One for each step of the whole run."""
    held_out: Batches | None
    keep: int
    deadline: float | None
    check_owner: Callable[[], None]


class Outcome(NamedTuple):
    step: int
    """The last one, which is saved."""
    reason: Wish
    weights: Params
    """Empty, unless the run is finished and they lie as inference needs them."""


def train(
    job: Job,
    step_fn: Callable[..., Any],
    state: TrainState,
    average: Average | None,
    migration: Migration,
    course: Course,
    folder: RunFolder,
) -> Outcome:
    """Runs the steps that `state` has not had yet, or as many as it may."""
    s, done, steps = course.settings, int(state.step), len(course.learning_rates)
    losses, eval_seconds = folder.eval_losses(), 0.0

    def held_out_loss() -> float:
        nonlocal eval_seconds
        assert course.held_out
        started = time.monotonic()
        loss = mean_loss(
            job.model_config, job.for_inference, {**migration.frozen, **state.weights}, course.held_out
        )[0]
        eval_seconds = time.monotonic() - started
        return loss

    def is_best(step: int) -> bool:
        log.catch_up(leave=1)
        loss = log.add_to_last("eval_loss", held_out_loss)
        if loss < min(losses.values(), default=math.inf):
            losses[step] = loss
        return step in losses

    def note_memory(line: Metrics) -> None:
        memory.add({"step": line["step"], "peak_bytes": peak_memory(job.execution.mesh.local_devices)})

    def prepare(step: int) -> tuple[Batch, Metrics]:
        tokens, targets = course.batches.counts(step - 1)
        facts = {
            "tokens": tokens,
            "target_tokens": targets,
            "epoch": step / course.batches.per_epoch,
            "learning_rate": float(course.learning_rates[step - 1]),
        }
        mesh, order = job.execution.mesh.shape, []
        if mesh.get("stage", 1) == 1:  # A pipeline waits at each tick, so even totals would gain it little.
            windows = [job.model_config.window if local else None for local in job.model_config.local_blocks]
            work = attention_work(course.batches.lengths(step - 1), windows)
            order = balance_rows(work, job.microbatch_size, row_shards(mesh))
        return job.put(course.batches.batch(step - 1, job.own_rows, order)), facts

    first_traced = min(done + 3, steps)  # The first steps are slower than the rest.
    traced = range(first_traced, min(first_traced + _TRACED_STEPS, steps + 1)) if s.profile else range(0)
    first_line, is_owed = {}, False
    if course.held_out and done == 0:
        first_line["initial_eval_loss"] = held_out_loss()
        say(f"Held-out loss before training: {first_line['initial_eval_loss']:.4f}")

    with (
        Watch(job.execution.mesh, course.deadline, s.checkpoint_minutes) as watch,
        Saver(folder.place, course.keep, losses, job.state) as saver,
        MetricsFile(folder.metrics_file) as file,
        MetricsFile(folder.memory_file) as memory,
        tracking(folder, done) as track,
        Progress(done, steps, folder.metrics()) as progress,
        ThreadPoolExecutor(1) as feeder,
        ThreadPoolExecutor(1) as watcher,
        contextlib.ExitStack() as tracing,
    ):
        log = StepLog([file.add, note_memory, progress.update, track], watcher, migration)
        upcoming = feeder.submit(prepare, done + 1)
        for step in range(done + 1, steps + 1):
            batch, facts = upcoming.result()
            upcoming = feeder.submit(prepare, min(step + 1, steps))
            if step in traced[:1]:
                log.catch_up()
                tracing.enter_context(_trace(folder.place / "profile"))
            queued_at = time.perf_counter()
            state, results = step_fn(state, migration.frozen, batch, course.learning_rates[step - 1])
            log.expect(step, results, queued_at, facts | (first_line if step == 1 else {}))
            if average:
                average.update(step, state.weights)
            if step in traced[-1:]:
                jax.block_until_ready(results)
                tracing.close()
            if course.held_out and (step == steps or step % (s.eval_every or steps) == 0):
                is_owed |= is_best(step)
                log.catch_up()
            if migration.is_due(step):
                log.catch_up()
                state = migration.rebalanced(state, steps - step)
            log.catch_up(leave=_STEPS_AHEAD)
            saver.check()
            course.check_owner()
            wish = watch.poll((_STEPS_AHEAD + 3) * log.step_seconds + eval_seconds + 2 * saver.seconds)
            is_end = step == steps or wish.stops
            if is_owed := is_owed or is_end or wish is Wish.SAVE or step % s.checkpoint_every == 0:
                log.catch_up()
            # A run in trouble must not push out good checkpoints.
            if is_owed and (is_end or not log.skipped):
                file.sync()  # A checkpoint is never ahead of its metrics.
                memory.sync()
                state = migration.at_home(state) if step == steps else migration.for_saving(state)
                state = restacking.for_storage(job, state)
                saver.save(
                    step,
                    state,
                    restacking.for_storage(job, average.arrays() if average else {}),
                    migration.facts() | {"settings": fixed_settings(s)},
                )
                state, is_owed = migration.after_saving(restacking.for_stages(job, state)), False
                watch.saved()
                if not is_end:
                    say(f"Saving step {step}.")
            if is_end:
                break
    if step < steps or job.execution.pipeline:
        return Outcome(step, wish if step < steps else Wish.NOTHING, {})
    return Outcome(
        step, Wish.NOTHING, {path: migration.frozen[path] for path in job.frozen} | dict(state.weights)
    )


@contextlib.contextmanager
def _trace(folder: Place) -> Iterator[None]:
    if not hosts.is_first():
        yield
        return
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(folder.path or scratch):
            yield
        if not folder.path:
            Place(scratch).copy_to(folder)
    say(f"Wrote a trace. To see it: pip install xprof && xprof --logdir {shlex.quote(str(folder))}")
