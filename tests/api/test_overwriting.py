"""`overwrite` replaces a run, and nothing else."""

import shutil

import pytest

import tpu_tune
from tests.support import runs
from tpu_tune import UserError
from tpu_tune.api.given_model import _is_resuming
from tpu_tune.checkpoints.runs import locking
from tpu_tune.cli.main import main
from tpu_tune.storage.places import Place


@pytest.fixture(scope="module")
def first(llama, id_rows, tmp_path_factory):
    return runs.train(llama, id_rows, tmp_path_factory.mktemp("run"), steps=3, overwrite=True)


@pytest.fixture
def run(first, tmp_path):
    return shutil.copytree(first.path, tmp_path / "run")


def test_the_run_is_replaced_and_the_users_files_stay(run, llama, id_rows):
    data = shutil.copy(id_rows, run / "mine.jsonl")
    (run / "report.html").write_text("of the old run")
    assert main(["train", *runs.flags(llama, data, run, steps=2, seed=1, overwrite=True)]) == 0
    assert runs.saved(run) == ["2"]
    assert len((run / "metrics.jsonl").read_text().splitlines()) == 2
    assert data.exists() and not (run / "report.html").exists()
    assert "overwrite" not in (run / "config.yaml").read_text().replace(str(run), "")


def test_a_stopped_run_says_to_resume_without_overwrite(run, llama, id_rows, capsys):
    assert not runs.train(llama, id_rows, run, steps=5000, max_time="1s", overwrite=True).finished
    assert "Without --overwrite, the same command goes on" in capsys.readouterr().err


def test_an_earlier_run_object_never_gives_the_new_runs_weights(run, llama, id_rows, tmp_path):
    earlier, resumed = (runs.train(llama, id_rows, run, steps=3) for _ in range(2))  # Neither loads weights.
    runs.train(llama, id_rows, run, steps=4)
    assert "step: 4" in (resumed.export(tmp_path / "resumed", format="peft") / "README.md").read_text()
    runs.train(llama, id_rows, run, steps=3, seed=1, overwrite=True)
    for use in (lambda: earlier.model, lambda: earlier.export(tmp_path / "out")):
        with pytest.raises(UserError, match="has been overwritten or removed since"):
            use()


def test_a_run_outlives_the_run_that_held_its_pretrained_model(llama, id_rows, tmp_path):
    model = tpu_tune.load(llama, simulate=1)
    norm = model.backbone.layer_norm.weights[0]
    norm.assign(norm.value * 2)  # So no name holds these weights, and the first run keeps them.
    first = runs.train(model, id_rows, tmp_path / "first", steps=1).path
    expected = runs.losses(runs.train(first, id_rows, tmp_path / "whole", steps=2, schedule="constant"))
    runs.train(first, id_rows, tmp_path / "second", steps=1, schedule="constant")
    runs.train(llama, id_rows, first, steps=1, overwrite=True)
    assert not (first / "source").exists()
    second = runs.train(first, id_rows, tmp_path / "second", steps=2, schedule="constant")
    assert runs.losses(second) == expected


def test_a_run_that_is_replaced_does_not_count_as_resumed(run):
    """A KerasHub model's sequence length would hold the first time that a cell runs, and not the second."""
    assert _is_resuming({"output": run}) and not _is_resuming({"output": run, "overwrite": True})


def test_whatever_is_refused_leaves_the_old_run_whole(run, llama, id_rows, tmp_path, monkeypatch):
    def refused(message, **settings):
        before = Place(str(run)).files() | {".lock": ""}
        with pytest.raises(UserError, match=message):
            runs.train(**{"model": llama, "data": id_rows, "output": run, "overwrite": True} | settings)
        assert Place(str(run)).files() | {".lock": ""} == before

    def fail(*args, **kwargs):
        raise UserError("The weights are damaged.")

    refused("the same folder", model=run)
    refused("which the new run reads as its --resume-from", resume_from=run)
    refused("which the new run reads as its --model", model=shutil.copytree(llama, run / "source"))
    refused("matches no kernel", lora_targets="qproj")
    refused("neither empty nor a run's folder", output=id_rows.parent)
    with locking.owning(Place(str(run))):
        refused("Another run is training")
    monkeypatch.setattr("tpu_tune.api.training.load_weights", fail)
    refused("The weights are damaged")
