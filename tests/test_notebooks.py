import re
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.support import models, presets

pytestmark = pytest.mark.slow


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs a notebook on 8 simulated devices, and gives what it printed."""
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")

    def run(name, **parameters):
        notebook = nbformat.read(Path(__file__).parent.parent / f"notebooks/{name}.ipynb", as_version=4)
        for cell in notebook.cells:
            if "parameters" in cell.metadata.get("tags", ()):
                cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
        nbclient.execute(notebook, cwd=tmp_path, timeout=600)
        return "".join(out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", ()))

    return run


def test_the_quick_start_runs(execute, tmp_path):
    model = models.write_model(tmp_path / "model", models.GEMMA)
    assert "on 8 × cpu" in execute("quickstart", MODEL=str(model), STEPS=5)
    assert (tmp_path / "runs/quickstart-hf-5/model.safetensors").is_file()


def test_the_gemma_tutorial_runs_on_a_preset(execute, tmp_path):
    presets.causal_lm("gemma", num_key_value_heads=8).save_to_preset(str(tmp_path / "preset"))
    data = models.write_rows(tmp_path / "reviews.jsonl", [{"text": text} for text in presets.TEXT[:4]])
    printed = execute("gemma", MODEL="preset", DATA=str(data), STEPS=200)
    assert "Layout gemma-tutorial on the mesh model=8" in printed
    assert re.findall(r"(Before|After): Best comedy movies in the 90s .+", printed) == ["Before", "After"]
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert last < first - 0.02
    assert (tmp_path / "runs/gemma-peft-200/adapter_model.safetensors").is_file()


def test_the_layer_notebook_trains_both_forms(execute):
    losses = re.findall(r"loss ([\d.]+) -> ([\d.]+)", execute("moe-layer"))
    assert [float(last) < float(first) / 2 for first, last in losses] == [True, True]
