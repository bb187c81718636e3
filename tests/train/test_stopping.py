"""When to save and to stop, without a model. tests/api/test_stops.py has whole runs that do so."""

import signal
import types

import jax
import pytest

from tpu_tune.train import stopping
from tpu_tune.train.stopping import Watch, Wish

MESH = jax.sharding.Mesh(jax.devices()[:1], ["batch"])


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(stopping, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("number", "raised"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit)],
)
def test_a_signal_waits_until_the_run_is_saved(number, raised):
    before = signal.signal(number, own := lambda *_: pytest.fail("the signal was not held back"))
    try:
        with Watch(MESH, None, 15) as watch:
            assert watch.poll(0) is Wish.NOTHING
            signal.raise_signal(number)
            wish = watch.poll(0)
        assert (wish.stops, signal.getsignal(number)) == (True, own)
    finally:
        signal.signal(number, before)
    with pytest.raises(raised):
        wish.pass_on()


def test_a_second_interrupt_does_not_wait():
    with Watch(MESH, None, 15):
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_save_is_due_once_for_each_period(clock):
    watch, wishes = Watch(MESH, None, 15), []
    for clock.now in (899, 900, 901, 1799, 1800):
        wishes.append(watch.poll(0))
    assert [wish is Wish.SAVE for wish in wishes] == [False, True, False, False, True]


def test_it_stops_early_enough_to_save_before_the_deadline(clock):
    watch, clock.now = Watch(MESH, 600, 15), 500
    assert (watch.poll(seconds_to_stop=99), watch.poll(seconds_to_stop=100)) == (
        Wish.NOTHING,
        Wish.OUT_OF_TIME,
    )
    Wish.OUT_OF_TIME.pass_on()  # It is no error.
