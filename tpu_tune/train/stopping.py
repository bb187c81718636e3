"""Decides between steps whether to save or to stop, on a signal or by the clock. All hosts decide alike."""

import enum
import math
import signal
import threading
import time
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_tune.console.display import say
from tpu_tune.sharding import hosts


class Wish(enum.IntEnum):
    """The highest of all hosts' holds."""

    NOTHING = 0
    SAVE = 1
    OUT_OF_TIME = 2
    TERMINATED = 3
    INTERRUPTED = 4

    @property
    def stops(self) -> bool:
        return self > Wish.SAVE

    def pass_on(self) -> None:
        """Once the run is saved, does what the signal would have done."""
        if self is Wish.INTERRUPTED:
            raise KeyboardInterrupt
        if self is Wish.TERMINATED:
            raise SystemExit(128 + signal.SIGTERM)


class Watch:
    """`deadline` is on the clock of `time.monotonic`. Inside its block, it takes the signals."""

    def __init__(self, mesh: Mesh, deadline: float | None, minutes_between_saves: float) -> None:
        self._deadline, self._between = deadline or math.inf, 60 * minutes_between_saves
        self._spread = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._highest = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._signalled, self._handlers = Wish.NOTHING, dict[int, Any]()
        self._agreed: Any = Wish.NOTHING
        self.saved()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def saved(self) -> None:
        self._next_save = time.monotonic() + self._between

    def poll(self, seconds_to_stop: float) -> Wish:
        """Call it once a step. Hosts agree through the devices, a step late, so that none waits for it."""
        now, wish = time.monotonic(), self._signalled
        if now + seconds_to_stop >= self._deadline:
            wish = max(wish, Wish.OUT_OF_TIME)
        if hosts.is_first() and now >= self._next_save:
            wish = max(wish, Wish.SAVE)
            self.saved()
        if hosts.count() == 1:
            return wish
        own = hosts.put(np.full(self._spread.num_devices, wish, np.int32), self._spread)
        earlier, self._agreed = self._agreed, self._highest(own)
        return Wish(int(earlier))

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self._signalled is Wish.INTERRUPTED:
            raise KeyboardInterrupt
        self._signalled = Wish.INTERRUPTED if number == signal.SIGINT else Wish.TERMINATED
        again = " Interrupt again to stop without saving." * (number == signal.SIGINT)
        # From another thread, since this one may be in the middle of a print.
        threading.Thread(target=say, args=[f"Saving, and then stopping.{again}"]).start()
