"""When to save and to stop, without a model. tests/api/test_stops.py has whole runs that do so."""

import signal
import types

import jax
import pytest

from tpu_tune.train.callbacks import stopping
from tpu_tune.train.callbacks.stopping import Stopping
from tpu_tune.train.loop import StopReason

MESH = jax.sharding.Mesh(jax.devices()[:1], ["batch"])


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(stopping, "time", clock)
    return clock


def after_step(callback, step_seconds=0, saving_seconds=0):
    """A loop as the callback leaves it."""
    loop = types.SimpleNamespace(
        log=types.SimpleNamespace(step_seconds=step_seconds),
        callbacks=[callback, types.SimpleNamespace(seconds_to_stop=lambda: saving_seconds)],
        stop_reason=StopReason.NONE,
        should_save=False,
    )
    callback.after_step(loop)
    return loop


@pytest.mark.parametrize(
    ("number", "raised"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit)],
)
def test_a_signal_waits_until_the_run_is_saved(number, raised):
    before = signal.signal(number, own := lambda *_: pytest.fail("the signal was not held back"))
    callback = Stopping(MESH, None, 15)
    try:
        with callback.running(None):
            assert after_step(callback).stop_reason is StopReason.NONE
            signal.raise_signal(number)
            reason = after_step(callback).stop_reason
        assert signal.getsignal(number) is own
    finally:
        signal.signal(number, before)
    with pytest.raises(raised):
        reason.raise_signal_error()


def test_a_second_interrupt_does_not_wait():
    with Stopping(MESH, None, 15).running(None):
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_save_is_due_once_for_each_period(clock):
    callback, is_due = Stopping(MESH, None, 15), []
    with callback.running(None):
        for clock.now in (899, 900, 901, 1799, 1800):
            is_due.append(after_step(callback).should_save)
    assert is_due == [False, True, False, False, True]


def test_it_stops_early_enough_for_five_steps_and_the_saving(clock):
    callback = Stopping(MESH, 600, 15)
    with callback.running(None):
        clock.now = 500
        assert after_step(callback, step_seconds=10, saving_seconds=49).stop_reason is StopReason.NONE
        assert after_step(callback, step_seconds=10, saving_seconds=50).stop_reason is StopReason.OUT_OF_TIME
    StopReason.OUT_OF_TIME.raise_signal_error()  # It is no error.
