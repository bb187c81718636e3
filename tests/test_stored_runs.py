"""Run folders of every released format must open, whole. Never write these fixtures again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tpu_tune
from tests.support import reference, runs

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    return Path("run-v1")


def test_version_1_evaluates_and_exports(run):
    logged = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
    assert tpu_tune.evaluate(run, "run-v1.csv", simulate=1)["loss"] == pytest.approx(logged, abs=1e-5)
    exported = reference.read_model(tpu_tune.export(run, "out", checkpoint="best"))
    model = tpu_tune.load(run, checkpoint="best", simulate=1)
    np.testing.assert_allclose(
        model(np.arange(9)[None])[0], reference.logits(*exported, np.arange(9)), atol=1e-4
    )
    assert "Be a pet." in Path("out/chat_template.jinja").read_text()


def test_version_1_resumes_with_its_moments_and_its_order_of_data(run):
    logged = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    shutil.rmtree(run / "checkpoints/6")
    assert runs.losses(tpu_tune.finetune(run / "config.yaml")) == pytest.approx(logged, abs=1e-5)


def test_a_run_whose_text_now_gives_other_tokens_opens_and_goes_on_if_asked(run):
    """Its later pieces of text had no start token, and it has no digest of its rows."""
    run = run.with_name("run-v1-text")
    before = runs.stored_weights(run.absolute())
    model = tpu_tune.load(run, simulate=1)
    exported = reference.read_model(tpu_tune.export(run, "out"))
    np.testing.assert_allclose(
        model(np.arange(9)[None])[0], reference.logits(*exported, np.arange(9)), atol=1e-4
    )
    with pytest.raises(tpu_tune.UserError, match=r"the data has changed, or a fix.* --allow-data-change"):
        tpu_tune.finetune(run / "config.yaml", steps=4)
    resumed = tpu_tune.finetune(run / "config.yaml", steps=4, allow_data_change=True)
    assert [line["step"] for line in resumed.metrics] == [1, 2, 3, 4]
    # One more step of Adam, at the schedule's last rate of 0.005, moves no weight much further than that.
    moved = [
        np.abs(after - before[path]).max() for path, after in runs.stored_weights(run.absolute()).items()
    ]
    assert 0 < min(moved) <= max(moved) < 0.01
