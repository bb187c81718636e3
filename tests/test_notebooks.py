import re
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.support import models


@pytest.mark.slow
def test_the_quick_start_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")
    model = models.write_model(tmp_path / "model", models.GEMMA)
    notebook = nbformat.read(Path(__file__).parent.parent / "notebooks/quickstart.ipynb", as_version=4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += f"\nMODEL = {str(model)!r}\nSTEPS = 5"
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    printed = "".join(out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", ()))
    assert "on 8 × cpu" in printed
    assert (tmp_path / "runs/quickstart-hf-5/model.safetensors").is_file()


@pytest.mark.slow
def test_the_layer_notebook_trains_both_forms(tmp_path):
    notebook = nbformat.read(Path(__file__).parent.parent / "notebooks/moe-layer.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    printed = "".join(out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", ()))
    losses = re.findall(r"loss ([\d.]+) -> ([\d.]+)", printed)
    assert [float(last) < float(first) / 2 for first, last in losses] == [True, True]
