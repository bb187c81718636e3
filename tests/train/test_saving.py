import jax
import jax.numpy as jnp
import pytest
from orbax.checkpoint._src.futures import future

from tpu_tune import UserError
from tpu_tune.places import Place
from tpu_tune.train.checkpoints import saved_steps
from tpu_tune.train.optimizer import TrainState
from tpu_tune.train.saving import Saver


def save(folder, monkeypatch, gigabytes, hours):
    """Saves a few values, as a run of `gigabytes` whose write takes `hours` by Orbax's clock."""
    remaining = future.get_remaining_time
    monkeypatch.setattr(
        future, "get_remaining_time", lambda start, limit: remaining(start - hours * 3600, limit)
    )
    weights = {"w": jnp.ones(4)}
    like = TrainState((), {"w": jax.ShapeDtypeStruct((gigabytes, 10**9), jnp.int8)}, {}, {})
    with Saver(Place.of(folder), 1, {}, like) as saver:
        saver.save(1, TrainState(jnp.int32(1), weights, weights, weights), {}, {})


def test_a_large_save_may_take_hours(tmp_path, monkeypatch):
    save(tmp_path, monkeypatch, gigabytes=100, hours=6)
    assert saved_steps(Place.of(tmp_path)) == [1]


def test_a_small_save_that_hangs_as_long_is_given_up(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"Could not save step 1.*timed out, with a limit of 77 min"):
        save(tmp_path, monkeypatch, gigabytes=1, hours=6)
