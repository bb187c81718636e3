"""Records a few steps with JAX's profiler, for --profile."""

import contextlib
import shlex
import tempfile
from collections.abc import Iterator

import jax

from tpu_tune.console.display import say
from tpu_tune.sharding import hosts
from tpu_tune.storage.places import Place
from tpu_tune.train.loop import Callback, Loop

_WARMUP_STEPS = 2
"""The first steps are slower than the rest."""
_TRACED_STEPS = 3


class Profiling(Callback):
    def __init__(self, folder: Place) -> None:
        self._folder, self._tracing = folder, contextlib.ExitStack()

    def running(self, loop: Loop) -> contextlib.AbstractContextManager[object]:
        self._first = min(loop.step + _WARMUP_STEPS + 1, loop.total_steps)
        self._last = min(self._first + _TRACED_STEPS - 1, loop.total_steps)
        return self._tracing

    def before_step(self, loop: Loop) -> None:
        if loop.step == self._first:
            loop.log.flush()
            if hosts.is_first():
                self._tracing.enter_context(_trace(self._folder))

    def after_step(self, loop: Loop) -> None:
        if loop.step == self._last:
            jax.block_until_ready(loop.state)
            self._tracing.close()


@contextlib.contextmanager
def _trace(folder: Place) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(folder.path or scratch):
            yield
        if not folder.path:
            Place(scratch).copy_to(folder)
    say(f"Wrote a trace. To see it: pip install xprof && xprof --logdir {shlex.quote(str(folder))}")
