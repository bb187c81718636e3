"""What counts as a damaged checkpoint, and what becomes of one."""

import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore

from tests.support import buckets
from tpu_tune import UserError
from tpu_tune.checkpoints.runs import damage
from tpu_tune.checkpoints.runs.checkpoints import Checkpoint, saved_steps
from tpu_tune.checkpoints.runs.damage import DamagedCheckpoint
from tpu_tune.checkpoints.runs.saving import Saver, remove_unfinished
from tpu_tune.checkpoints.runs.state import TrainState
from tpu_tune.sharding import hosts
from tpu_tune.storage.places import Place

HARMS = {
    "missing": lambda content: None,
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "zeros": lambda content: bytes(len(content)),
    "flipped": lambda content: content[:50] + bytes([content[50] ^ 1]) + content[51:],
}


@pytest.fixture(scope="module")
def state():
    values = {"w": jnp.array(np.random.default_rng(0).normal(size=(1, 9000)), jnp.float32)}
    return TrainState(jnp.int32(1), values, values, values)


@pytest.fixture(scope="module")
def whole(tmp_path_factory, state):
    run = tmp_path_factory.mktemp("run")
    with Saver(Place.of(run), 1, {}, state) as saver:
        saver.save(1, state, {}, {})
    return run


@pytest.fixture
def checkpoint(whole, tmp_path):
    return Checkpoint(Place.of(shutil.copytree(whole, tmp_path / "run")), 1)


def largest(checkpoint, pattern):
    return max(checkpoint.folder.path.glob(pattern), key=os.path.getsize)


def assert_unreadable(checkpoint, like, message):
    with pytest.raises(UserError, match=message) as raised:
        checkpoint.restore(like)
    assert not isinstance(raised.value, DamagedCheckpoint)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("pattern", ["state/manifest.ocdbt", "state/d/*", "state/ocdbt.process_0/d/*"])
def test_harm_to_a_file_is_damage(checkpoint, state, pattern, harm):
    file = largest(checkpoint, pattern)
    content = HARMS[harm](file.read_bytes())
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(DamagedCheckpoint, match=r"checkpoints/1 is damaged: .* Copy it again"):
        checkpoint.restore(state)


@pytest.mark.parametrize("harm", ["missing", "empty", "cut", "zeros"])
def test_harm_to_the_checksums_is_damage(checkpoint, state, harm):
    file = checkpoint.folder.path / "facts/metadata"
    content = HARMS[harm](file.read_bytes())
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(DamagedCheckpoint, match="facts/metadata"):
        checkpoint.restore(state)


def test_an_array_without_a_checksum_is_damage(checkpoint, state):
    file = checkpoint.folder.path / "facts/metadata"
    file.write_text(file.read_text().replace("mu.w", "mu.x"))
    with pytest.raises(DamagedCheckpoint, match=r"mu\.w does not match its checksum"):
        checkpoint.restore(state)


def test_a_file_that_the_system_cannot_open_is_no_damage(checkpoint, state):
    file = largest(checkpoint, "state/ocdbt.process_0/d/*")
    file.unlink()
    file.symlink_to(file)
    assert_unreadable(checkpoint, state, "Cannot read .*symbolic links")


@pytest.mark.parametrize(
    "error",
    [
        MemoryError("std::bad_alloc"),
        TypeError("a new version's argument"),
        ValueError("INTERNAL: something is damaged"),
        ValueError("NOT_FOUND: Failed to read: No such device [os_error_code='19']"),
        ValueError("FAILED_PRECONDITION: Allocation error : not enough memory; at uncompressed byte 0"),
    ],
    ids=str,
)
def test_any_other_error_is_no_damage_and_is_named(checkpoint, state, monkeypatch, error):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(tensorstore, "open", fail)
    assert_unreadable(checkpoint, state, f"Cannot read .*{type(error).__name__}: {str(error)[:20]}")


def test_a_checkpoint_of_another_model_is_no_damage(checkpoint, state):
    assert_unreadable(checkpoint, state._replace(weights={"v": state.step}), "does not fit .* no weights.v")
    assert_unreadable(checkpoint, state._replace(mu={"w": jnp.ones(3)}), r"does not fit .* not float32\(3,\)")


@pytest.fixture
def server(whole):
    """Its bucket has the checkpoint in `run`."""
    with buckets.serving() as server:
        for file in filter(Path.is_file, whole.rglob("*")):
            server.put(f"run/{file.relative_to(whole)}", file.read_bytes())
        yield server


def test_a_buckets_refusals_are_no_damage_and_a_lost_file_is(server, state, monkeypatch):
    def refusing(code):
        return lambda handler, name: handler.answer(code) if "process_0/d/" in name else one(handler, name)

    run, one = Place.of("gs://bucket/run"), server.RequestHandlerClass.one
    jax.tree.map(np.testing.assert_array_equal, Checkpoint(run, 1).restore(state), state)
    for code, cause in ((400, "Bad Request"), (403, "Forbidden"), (407, "Proxy Authentication")):
        monkeypatch.setattr(server.RequestHandlerClass, "one", refusing(code))
        assert_unreadable(Checkpoint(run, 1), state, f"Cannot read .*{cause}")
    monkeypatch.setattr(server.RequestHandlerClass, "one", refusing(404))
    with pytest.raises(DamagedCheckpoint):
        Checkpoint(run, 1).restore(state)


@pytest.mark.parametrize("is_local", [True, False])
def test_setting_aside_keeps_every_file_and_what_was_set_aside_before(server, checkpoint, is_local):
    def contents(folder):
        return {name: (folder / name).read() for name in folder.files()}

    run = checkpoint.run if is_local else Place.of("gs://bucket/run")
    (run / "checkpoints/1.damaged/earlier").write(b"kept")
    before = contents(run / "checkpoints/1")
    Checkpoint(run, 1).set_aside()
    assert (run / "checkpoints").children() == ["1.damaged", "1.damaged-2"]
    remove_unfinished(run)
    assert saved_steps(run) == []
    assert contents(run / "checkpoints/1.damaged") == {"earlier": b"kept"}
    assert contents(run / "checkpoints/1.damaged-2") == before


def test_another_hosts_damage_is_damage_here_but_its_other_error_outweighs_damage_here(monkeypatch):
    def other_host_answers(*answers):
        rest = iter(answers)
        monkeypatch.setattr(hosts, "gather", lambda own: [own, next(rest)])

    other_host_answers(None, "It is cut.")
    with pytest.raises(DamagedCheckpoint, match="It is cut"), damage.reading_together():
        pass
    other_host_answers("No access.")
    with pytest.raises(UserError, match="On host 1: No access") as raised, damage.reading_together():
        raise DamagedCheckpoint("It is cut.")
    assert not isinstance(raised.value, DamagedCheckpoint)
