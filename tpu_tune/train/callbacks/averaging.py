"""An exponential moving average (EMA) of the trained weights. Each host has its shards in its own memory."""

import collections
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from tpu_tune.checkpoints.runs.state import Shards, on_host
from tpu_tune.console.display import warn
from tpu_tune.errors import UserError
from tpu_tune.model.weight import Params
from tpu_tune.train.loop import Callback, CheckpointExtras, Loop


def check_ema_settings(decay: float, every: int, steps: int) -> None:
    if every > steps:
        raise UserError(
            f"--ema-every {every} is more than the run's {steps} steps, so nothing would be averaged. Lower "
            "it."
        )
    if steps % every:
        warn(f"with --ema-every {every}, the average lacks the last {steps % every} step(s).")
    if decay**steps > 0.1:
        warn(
            f"after {steps} steps, {decay**steps:.0%} of the average is still the starting weights. Lower "
            "--ema."
        )


class WeightAveraging(Callback):
    """After every `every` steps, `average += (1 - decay**every) * (weights - average)`."""

    def __init__(self, decay: float, every: int) -> None:
        self._every, self._share = every, np.float32(1 - decay**every)
        self._average: dict[str, Shards] = {}
        self._thread = ThreadPoolExecutor(1)
        self._pending: collections.deque[Future[None]] = collections.deque()

    def restore(self, loop: Loop, extras: CheckpointExtras) -> None:
        for path, array in copied_to_host(extras.ema or loop.state.weights).items():
            self._average[path] = {index: shard.copy() for index, shard in _shards_of(array).items()}

    def after_step(self, loop: Loop) -> None:
        """Queues a copy behind the step, and leaves the arithmetic to a thread."""
        if loop.step % self._every == 0:
            self._wait(leave=1)  # Or copies would pile up on a slow host.
            self._pending.append(self._thread.submit(self._add, copied_to_host(loop.state.weights)))

    def before_save(self, loop: Loop, extras: CheckpointExtras) -> None:
        self._wait(leave=0)
        like = loop.job.trained
        extras.ema = {path: on_host(shards, like[path]) for path, shards in self._average.items()}

    def _add(self, weights: Params) -> None:
        def updated(path: str) -> Shards:
            old, new = self._average[path], {}
            for index, shard in _shards_of(weights[path]).items():
                new[index] = shard - old[index]  # A new array, since a checkpoint may be reading the old one.
                new[index] *= self._share
                new[index] += old[index]
            return new

        with ThreadPoolExecutor(8) as threads:
            for path, shards in zip(weights, threads.map(updated, weights), strict=True):
                self._average[path] = shards

    def _wait(self, leave: int) -> None:
        while len(self._pending) > leave:
            self._pending.popleft().result()


def _shards_of(array: jax.Array) -> Shards:
    distinct = {str(shard.index): shard for shard in array.addressable_shards}
    return {index: np.asarray(shard.data) for index, shard in distinct.items()}


def copied_to_host(weights: Params) -> dict[str, jax.Array]:
    """The next step takes over the weights' memory, and waits for these copies before it writes there."""
    shardings = {path: array.sharding.with_memory_kind("pinned_host") for path, array in weights.items()}
    return jax.device_put(dict(weights), shardings, may_alias=False)
