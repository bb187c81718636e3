import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint._src.futures import future

from tests.support.disks import leave_free
from tpu_tune import UserError
from tpu_tune.checkpoints.runs.checkpoints import Checkpoint, saved_steps
from tpu_tune.checkpoints.runs.saving import Saver, require_space, worth_keeping
from tpu_tune.checkpoints.runs.state import TrainState
from tpu_tune.storage.places import Place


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


def test_the_last_few_and_the_best_are_worth_keeping():
    assert worth_keeping([2, 4, 6, 8, 10], {2: 1.0, 4: 0.5, 8: 0.7, 3: 0.1}, keep=2) == [4, 8, 10]
    assert worth_keeping([2, 4, 6], {}, keep=1) == [6]


def test_space_for_what_is_sure_what_may_come_and_an_export(tmp_path, monkeypatch, capsys):
    def said(free):
        leave_free(monkeypatch, free)
        require_space(Place.of(tmp_path), size=100, planned=2, most=4, export_size=300)
        return capsys.readouterr().err

    assert not said(500)
    assert "a merged export takes 300" in said(499)
    assert "if this run is stopped or takes long" in said(399)
    with pytest.raises(UserError, match=r"checkpoints need 200.*--keep-checkpoints"):
        said(199)


def test_the_experts_load_comes_back_on_another_mesh_or_as_zeros_if_none_was_stored(tmp_path):
    weights = {"w": jnp.ones(4)}
    without = TrainState(jnp.int32(1), weights, weights, weights)
    state = without._replace(expert_load=jnp.array([[3, 2**24 + 1]]))
    with Saver(Place.of(tmp_path), 2, {}, state) as saver:
        saver.save(1, without, {}, {})
        saver.save(2, state, {}, {})
    on_both = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ["batch"]), jax.P())
    like = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=on_both), state)
    for step, expected in ((1, [[0, 0]]), (2, [[3, 2**24 + 1]])):
        load = Checkpoint(Place.of(tmp_path), step).restore(like).expert_load
        assert (load.tolist(), load.dtype, load.sharding) == (expected, jnp.int32, on_both)
