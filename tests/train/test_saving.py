import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint._src.futures import future

from tpu_tune import UserError
from tpu_tune.places import Place
from tpu_tune.train.checkpoints import Checkpoint, saved_steps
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


def test_replicas_share_the_write_of_a_large_array_and_not_of_a_small_one(tmp_path):
    on_both = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ["batch"]), jax.P())
    values = {"small": np.ones((4, 8), "f"), "large": np.arange(2**22, dtype="f").reshape(4, -1)}
    state = jax.device_put(TrainState(np.int32(1), values, values, values), on_both)
    with Saver(Place.of(tmp_path), 1, {}, state) as saver:
        saver.save(1, state, {}, {})
    (file,) = (tmp_path / "checkpoints/1/state/array_metadatas").iterdir()
    entries = [entry["array_metadata"] for entry in json.loads(file.read_text())["array_metadatas"]]
    written = {entry["param_name"]: entry["write_shape"] for entry in entries}
    assert (written["weights.small"], written["weights.large"]) == ([4, 8], [2, 2**20])
    jax.tree.map(np.testing.assert_array_equal, Checkpoint(Place.of(tmp_path), 1).restore(state), state)
