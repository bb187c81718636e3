"""Stops a run on a signal or before its deadline, and asks for checkpoints by the clock."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_tune.console.display import say
from tpu_tune.sharding import hosts
from tpu_tune.train.loop import STEPS_AHEAD, Callback, Loop, StopReason

_SPARE_STEPS = 3
"""Beside those that are queued: until the next look at the clock, for the hosts to agree, and a margin."""


class Stopping(Callback):
    """All hosts decide alike. `deadline` is on the clock of `time.monotonic`."""

    def __init__(self, mesh: Mesh, deadline: float | None, minutes_between_saves: float) -> None:
        self._deadline = deadline or math.inf
        self._seconds_between_saves = 60 * minutes_between_saves
        self._signalled = StopReason.NONE
        self._row_per_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._highest = jax.jit(_highest_vote, out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._earlier_votes: Any = np.zeros(2, np.int32)

    @contextlib.contextmanager
    def running(self, loop: Loop) -> Iterator[None]:
        """Holds the signals back."""
        self._restart_save_timer()
        handlers: dict[signal.Signals, Any] = {}
        try:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        handlers[number] = signal.signal(number, self._on_signal)
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def after_step(self, loop: Loop) -> None:
        seconds_to_stop = (STEPS_AHEAD + _SPARE_STEPS) * loop.log.step_seconds
        seconds_to_stop += sum(callback.seconds_to_stop() for callback in loop.callbacks)
        now, reason = time.monotonic(), self._signalled
        if now + seconds_to_stop >= self._deadline:
            reason = max(reason, StopReason.OUT_OF_TIME)
        is_save_due = hosts.is_first() and now >= self._next_save
        if is_save_due:
            self._restart_save_timer()
        if hosts.count() > 1:
            reason, is_save_due = self._agree(reason, is_save_due)
        loop.stop_reason = max(loop.stop_reason, reason)
        loop.should_save |= is_save_due

    def after_save(self, loop: Loop) -> None:
        self._restart_save_timer()

    def _agree(self, reason: StopReason, is_save_due: bool) -> tuple[StopReason, bool]:
        """The hosts vote through the devices. The result is read a step later, so that none waits for it."""
        votes = np.tile(np.array([reason, is_save_due], np.int32), (self._row_per_device.num_devices, 1))
        earlier = self._earlier_votes
        self._earlier_votes = self._highest(hosts.put(votes, self._row_per_device))
        agreed_reason, agreed_save = np.asarray(earlier).tolist()
        return StopReason(agreed_reason), bool(agreed_save)

    def _restart_save_timer(self) -> None:
        self._next_save = time.monotonic() + self._seconds_between_saves

    def _on_signal(self, number: int, frame: object) -> None:
        message = "Saving, and then stopping."
        if number != signal.SIGINT:
            self._signalled = StopReason.TERMINATED
        elif self._signalled is StopReason.INTERRUPTED:
            raise KeyboardInterrupt
        else:
            self._signalled = StopReason.INTERRUPTED
            message += " Interrupt again to stop without saving."
        # From another thread, since this one may be in the middle of a print.
        threading.Thread(target=say, args=[message]).start()


def _highest_vote(votes: jax.Array) -> jax.Array:
    """(devices, questions) to (questions,)."""
    return votes.max(axis=0)
