"""A mixture's run whose checkpoint, of step 3 of 6, has no `expert_load`. Never write this fixture again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tpu_tune
from tests.support import reference, runs


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "fixtures/experts-v1", tmp_path / "copy"))
    return Path("run")


def read_lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


@pytest.mark.slow
def test_it_evaluates_and_exports(run):
    rows = [row | {"labels": row["input_ids"]} for row in read_lines("ids.jsonl")]
    before, after = (
        reference.mean_loss(*reference.read_model(folder), rows)[0]
        for folder in (Path("model"), tpu_tune.export(run, "out"))
    )
    assert after < before - 0.1
    assert tpu_tune.evaluate(run, "ids.jsonl", simulate=1)["loss"] == pytest.approx(after, abs=1e-5)


@pytest.mark.slow
def test_it_resumes(run):
    logged = read_lines(run / "metrics.jsonl")
    resumed = tpu_tune.finetune(run / "config.yaml")
    for name in ("loss", "balance_loss", "router_z_loss"):  # Step 4 measures the stored weights.
        assert resumed.metrics[3][name] == pytest.approx(logged[3][name], abs=1e-5)
    np.testing.assert_allclose(runs.losses(resumed), [line["loss"] for line in logged], atol=1e-2)
    assert runs.saved(run) == ["3", "6"]
