"""Each notebook's real cells, with small models through its parameters. Colab and Kaggle are stand-ins."""

import json
import re
import sys

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError

from tests.support import models, notebooks, platforms, presets
from tests.support.cases import long
from tests.support.notebooks import printed, shown

SECRET = "hf_notebooksecret"
PLATFORMS = f"import pytest, runpy; platforms = runpy.run_path({platforms.__file__!r})"
KAGGLE = f"""
{PLATFORMS}
import huggingface_hub
platforms["kaggle"](pytest.MonkeyPatch(), {{"HF_TOKEN": "{SECRET}"}})

class Hub:
    def create_repo(self, name, private, exist_ok):
        self.private = private and name != "user/public"
    def repo_info(self, name):
        return self
    def upload_folder(self, repo_id, folder_path):
        print("Uploaded", folder_path, "with a token:", huggingface_hub.get_token() == "{SECRET}")

huggingface_hub.HfApi = Hub
"""
COLAB = f"{PLATFORMS}; platforms['colab'](pytest.MonkeyPatch())"
pytestmark = pytest.mark.slow


@pytest.fixture
def execute(tmp_path, monkeypatch):
    def run(name, devices=8, platform="", python=None, **parameters):
        monkeypatch.setenv("JAX_NUM_CPU_DEVICES", str(devices))
        monkeypatch.setenv("PIP_NO_INDEX", "1")  # The install cell must not change the tests' environment.
        cells = notebooks.cells_of(name)
        (cell,) = (cell for cell in cells if "parameters" in cell.metadata.get("tags", ()))
        cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
        return notebooks.execute([nbformat.v4.new_code_cell(platform), *cells], tmp_path, python)[0]

    return run


def test_the_quick_start_uploads_from_kaggle_and_goes_on_the_next_day(execute, tmp_path):
    given = {"MODEL": str(models.write_model(tmp_path / "model", models.GEMMA)), "platform": KAGGLE}
    # This kernel starts cold, so that its cells make every import.
    first = execute("quickstart", python=[sys.executable], **given, STEPS=5, UPLOAD_TO="user/new")
    assert "on 8 × cpu" in printed(first)
    assert "Uploaded runs/quickstart-hf-5 with a token: True" in printed(first)
    assert all(part in shown(first) for part in ("<mark>", "step 5/5", "<iframe"))
    assert not [
        f for f in (tmp_path / "runs").rglob("*") if f.is_file() and SECRET.encode() in f.read_bytes()
    ]
    (tmp_path / "runs").rename(tmp_path / "input")
    with pytest.raises(CellExecutionError, match="user/public exists and is public"):
        execute("quickstart", 1, **given, STEPS=7, RESUME_FROM="input/quickstart", UPLOAD_TO="user/public")
    before, after = ((tmp_path / name / "quickstart/metrics.jsonl").read_text() for name in ("input", "runs"))
    assert after.startswith(before)
    assert (tmp_path / "runs/quickstart-hf-7/model.safetensors").is_file()


def test_the_install_cell_asks_for_a_restart_after_an_upgrade(execute):
    with pytest.raises(CellExecutionError, match=r"numpy was upgraded while in use\. Restart"):
        execute("planning", platform="import numpy; numpy.__version__ = '1.0'")


@pytest.mark.parametrize(
    ("devices", "kind", "written"),
    [(8, "keras-hub", "config.json"), long(1, "peft", "adapter_model.safetensors")],
)
def test_the_gemma_tutorial_runs_on_a_preset(execute, tmp_path, devices, kind, written):
    presets.causal_lm("gemma", num_key_value_heads=8).save_to_preset(str(tmp_path / "preset"))
    data = models.write_rows(tmp_path / "reviews.jsonl", [{"text": text} for text in presets.TEXT[:4]])
    done = printed(execute("gemma", devices, MODEL="preset", DATA=str(data), EPOCHS=80, FORMAT=kind))
    assert f"as the mesh {'model=8' if devices == 8 else 'batch=1'}" in " ".join(done.split())
    assert devices == 1 or re.search(
        r"decoder_block_1/ffw_linear/kernel +\(48, 64\) +\w+\('model', None\)", done
    )
    assert re.findall(r"(Before|After): Best comedy movies in the 90s .+", done) == ["Before", "After"]
    first, *_, last = json.loads(re.search(r"Loss: (.*)", done)[1])
    assert last < first - 0.005
    assert (tmp_path / f"runs/gemma-{kind}" / written).is_file()


def test_the_experts_notebook_keeps_its_run_on_colabs_drive(execute, mixtral, tmp_path):
    done = execute("experts", platform=COLAB, MODEL=str(mixtral), STEPS=4, SEQ_LEN=64, DRIVE="drive")
    assert "on the mesh expert=8" in shown(done)
    assert "Expert load, step 4" in shown(done)
    assert (tmp_path / "drive/MyDrive/tpu-tune/experts-peft-4/adapter_model.safetensors").is_file()


def test_the_planning_notebook_shows_tables(execute):
    done = execute("planning", COMPILE=False)
    assert all(part in shown(done) for part in ("Peak GiB", "tpu-tune train", "Per device"))
    assert "The smallest change that fits" in printed(done)


@pytest.mark.parametrize("devices", [8, long(1)])
def test_the_keras_notebook_trains_all_three_models(execute, devices):
    done = printed(execute("moe-layer", devices))
    assert "upp/kernel" in done
    losses = re.findall(r"loss ([\d.]+) -> ([\d.]+)", done)
    assert [float(last) < float(first) / 2 for first, last in losses] == [True] * 3
