"""One run at a time in a folder, without a model."""

import pytest

from tests.support import buckets
from tests.support.processes import wait_until
from tpu_tune import UserError
from tpu_tune.checkpoints.runs import locking
from tpu_tune.storage.places import Place


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(locking, "_HEARTBEAT_SECONDS", 0.2)
    with buckets.serving() as server:
        yield server


def assert_one_at_a_time(run):
    for _ in range(2):
        with locking.owning(run), pytest.raises(UserError, match="Another run is training in"):
            locking.owning(run).__enter__()


def test_a_folder_has_one_owner_and_a_refused_run_leaves_nothing(tmp_path):
    assert_one_at_a_time(Place.of(tmp_path / "run"))
    assert not list(tmp_path.iterdir())


def test_a_bucket_has_one_owner_and_a_dead_runs_lock_does_not_block(bucket):
    bucket.put("run/.lock", b"of a dead run")
    assert_one_at_a_time(Place.of("gs://bucket/run"))
    assert not bucket.objects


def test_a_run_learns_that_its_bucket_was_taken_over_and_leaves_the_others_lock(bucket):
    def take_over():
        """Again and again, since a beat that is under way may write over it."""
        bucket.put("run/.lock", b"of another run")
        check_owner()

    with locking.owning(Place.of("gs://bucket/run")) as check_owner:
        check_owner()
        with pytest.raises(UserError, match="Another run took over"):
            wait_until(take_over)
    assert bucket.objects["run/.lock"][0] == b"of another run"
