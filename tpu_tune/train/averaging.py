"""An exponential moving average of the trained weights, in host memory. Each host has its own shards."""

import collections
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from tpu_tune.checkpoints.runs.state import Shards, on_host
from tpu_tune.console.display import warn
from tpu_tune.errors import UserError
from tpu_tune.model.block import Params


def shards_of(array: jax.Array) -> Shards:
    return {
        key: np.asarray(shard.data)
        for key, shard in {str(s.index): s for s in array.addressable_shards}.items()
    }


def check_length(decay: float, every: int, steps: int) -> None:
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


class Average:
    """After every `every` steps, `average += (1 - decay**every) * (weights - average)`."""

    def __init__(self, start: Params, decay: float, every: int) -> None:
        self._every, self._share = every, np.float32(1 - decay**every)
        self._like = {
            path: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for path, a in start.items()
        }
        self._shards = {
            path: {k: part.copy() for k, part in shards_of(a).items()} for path, a in _copied(start).items()
        }
        self._thread = ThreadPoolExecutor(1)
        self._pending: collections.deque[Future[None]] = collections.deque()

    def update(self, step: int, weights: Params) -> None:
        """Queues a copy behind the step, and leaves the arithmetic to a thread."""
        if step % self._every == 0:
            self._wait(leave=1)  # Or copies would pile up on a slow host.
            self._pending.append(self._thread.submit(self._add, _copied(weights)))

    def arrays(self) -> dict[str, jax.Array]:
        self._wait(leave=0)
        return {path: on_host(shards, self._like[path]) for path, shards in self._shards.items()}

    def _add(self, weights: Mapping[str, jax.Array]) -> None:
        def one(path: str) -> Shards:
            old, new = self._shards[path], {}
            for key, part in shards_of(weights[path]).items():
                new[key] = part - old[key]  # A new array, since a checkpoint may be reading the old one.
                new[key] *= self._share
                new[key] += old[key]
            return new

        with ThreadPoolExecutor(8) as threads:
            for path, shards in zip(weights, threads.map(one, weights), strict=True):
                self._shards[path] = shards

    def _wait(self, leave: int) -> None:
        while len(self._pending) > leave:
            self._pending.popleft().result()


def _copied(weights: Params) -> dict[str, jax.Array]:
    """The next step takes over the weights' memory, and waits for these copies before it writes there."""
    shardings = {path: array.sharding.with_memory_kind("pinned_host") for path, array in weights.items()}
    return jax.device_put(dict(weights), shardings, may_alias=False)
