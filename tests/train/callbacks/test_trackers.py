"""Read back with TensorBoard's own reader, and from Weights & Biases' offline files."""

import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tpu_tune
from tests.support import runs


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:9"}
    settings |= {name: str(tmp_path) for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def test_tensorboard_has_each_step_once_after_a_resume(llama, id_rows, tmp_path):
    job = {"trackers": "tensorboard", "checkpoint_every": 2}
    first = runs.train(llama, id_rows, tmp_path / "run", steps=3, **job)
    (first.path / "checkpoints/3").rename(tmp_path / "lost")
    for file in (first.path / "tensorboard").iterdir():  # A later file of the same second would replace it.
        file.rename(file.with_name("events.out.tfevents.1.first"))
    run = runs.train(llama, id_rows, tmp_path / "run", steps=5, **job)
    logged = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in logged] == [1, 2, 3, 4, 5]
    assert [event.value for event in logged] == pytest.approx(runs.losses(run))


@pytest.mark.slow
def test_tensorboard_gets_the_steps_of_the_folder_that_is_resumed_from(llama, id_rows, tmp_path):
    old = runs.train(llama, id_rows, tmp_path / "old", steps=3)
    run = runs.train(llama, id_rows, tmp_path / "new", steps=5, trackers="tensorboard", resume_from=old.path)
    logged = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx(runs.losses(run))


def test_wandb_keeps_one_id_and_its_key_stays_out_of_the_run(llama, id_rows, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key := "7" * 40)
    runs.train(llama, id_rows, tmp_path / "old", steps=2, trackers="wandb")
    run = runs.train(
        llama, id_rows, tmp_path / "new", steps=4, trackers="wandb", resume_from=tmp_path / "old"
    )
    files = list(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert len({file.name for file in files}) == 1
    logged = b"".join(file.read_bytes() for file in files)
    assert all(repr(loss).encode() in logged for loss in runs.losses(run)[2:])
    assert not [file for file in run.path.rglob("*") if file.is_file() and key.encode() in file.read_bytes()]


@pytest.mark.slow
def test_a_tracker_that_fails_does_not_end_the_run(llama, id_rows, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tensorboardX.SummaryWriter.add_scalar", lambda *_: 1 / 0)
    assert runs.train(llama, id_rows, tmp_path / "run", steps=3, trackers="tensorboard").finished
    assert capsys.readouterr().err.count("the tracker tensorboard failed") == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("wand", "Did you mean 'wandb'"), ("tensorboard", "pip install tensorboardX"), ("wandb", "needs a key")],
)
def test_what_is_missing_is_named_before_the_run(llama, id_rows, tmp_path, monkeypatch, name, message):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    monkeypatch.delenv("WANDB_MODE")
    with pytest.raises(tpu_tune.UserError, match=message):
        runs.train(llama, id_rows, tmp_path / "run", trackers=name)
    assert not (tmp_path / "run").exists()
