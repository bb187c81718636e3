"""The cells that install and that find storage and secrets, on stand-ins for Colab's and Kaggle's images."""

import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

from tests.support import notebooks, platforms

NAMES = ["experts", "gemma", "moe-layer", "planning", "quickstart"]
FLAX = ["flax>=0.12", "jax<0.12.2"]


def test_the_cells_that_notebooks_share_are_alike():
    assert sorted(path.stem for path in notebooks.FOLDER.glob("*.ipynb")) == NAMES
    for mark, count in (('"pip"', 5), ("kaggle_secrets", 3), ("upload_folder", 3)):
        found = [cell.source for name in NAMES for cell in notebooks.cells_of(name) if mark in cell.source]
        found = [source.rpartition("format=FORMAT)")[2] for source in found]  # A run or a model is exported.
        assert len(found) == count
        assert (
            len({re.sub(r"(?m)^(wanted \+= |from importlib.util ).*\n", "", source) for source in found}) == 1
        )


@pytest.fixture
def install(monkeypatch):
    """Runs an install cell where only `packages` are, and gives what each call of pip was asked for."""

    def run(name, packages, modules=(), failures=0):
        asked, packages = [], {"jax": "0.11.2"} | packages

        def pip(command, **_):
            asked.append(command[command.index("-q") + 1 :])
            status = int(len(asked) <= failures)
            return subprocess.CompletedProcess(command, status, stderr="No matching distribution")

        with monkeypatch.context() as patch:
            patch.setattr("subprocess.run", pip)
            patch.setattr("sys.platform", "linux")
            patch.setattr("platform.machine", lambda: "x86_64")
            patch.setattr("importlib.metadata.distributions", lambda name: [name] * (name in packages))
            patch.setattr("importlib.metadata.version", packages.__getitem__)
            patch.setattr("importlib.util.find_spec", lambda name: name in modules or None)
            patch.setitem(sys.modules, "sys", _sys_of_a_new_kernel())
            exec(notebooks.source_with(name, '"pip"'), {"SOURCE": "our.whl", "DATA": "tfds:imdb_reviews"})
        return asked

    return run


def _sys_of_a_new_kernel():
    return types.SimpleNamespace(executable=sys.executable, platform=sys.platform, modules={})


@pytest.mark.parametrize("failures", [0, 1])
def test_the_install_cell_holds_jax_and_says_if_its_libtpu_is_not_served(install, capsys, failures):
    assert install("planning", {"tpu-tune": "0.1.0"}, failures=failures) == [["jax[tpu]==0.11.2"]]
    assert bool(re.search(r"(?s)A TPU needs it.*No matching", capsys.readouterr().out)) == bool(failures)


def test_pip_is_told_to_keep_the_images_packages_working(install):
    image = {"datasets": "4.8.5", "flax": "0.11.2", "numpy": "2.1.3", "requests": "2.32.4"}
    assert install("quickstart", image)[0] == [
        "our.whl",
        *FLAX,
        "datasets>=5.2",
        "numpy==2.1.3",
        "requests==2.32.4",
    ]


@pytest.mark.parametrize("image", [{}, {"numpy": "1.26.4", "requests": "2.31.0"}], ids=str)
def test_what_is_absent_or_too_old_for_us_is_not_held(install, image):
    assert install("quickstart", image)[0] == ["our.whl"]


def test_a_failed_installation_stops_the_notebook_with_pips_reason(install):
    with pytest.raises(RuntimeError, match="No matching"):
        install("quickstart", {}, failures=1)


def test_tensorflow_is_installed_only_where_no_build_of_it_is(install):
    tfds = ["tensorflow-datasets", "importlib_resources"]
    assert install("gemma", {"tensorflow-cpu": "2.20.0"}, modules=["tensorflow"])[0] == [*tfds, "our.whl"]
    assert install("gemma", {})[0] == [*tfds, "tensorflow", "our.whl"]


def find_storage(drive=None):
    names = {"Path": Path, "NAME": "run", "DRIVE": drive}
    exec(notebooks.source_with("experts", "kaggle_secrets"), names)
    return names["OUTPUT"]


@pytest.mark.parametrize("trouble", [None, "no token", "odd answer"])
def test_a_kaggle_account_without_secrets_goes_on(monkeypatch, capsys, trouble):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    platforms.kaggle(monkeypatch, {}, trouble)
    assert find_storage() == Path("runs/run")
    assert "HF_TOKEN" not in os.environ
    assert "Only a gated Hugging Face model and the upload need it" in capsys.readouterr().out


@pytest.mark.parametrize("trouble", ["access denied", "mount failed"])
def test_a_drive_that_colab_cannot_mount_gets_its_fix(monkeypatch, tmp_path, trouble):
    platforms.colab(monkeypatch, trouble)
    with pytest.raises(RuntimeError, match=r"Allow access.*set DRIVE = None"):
        find_storage(str(tmp_path))
    assert find_storage() == Path("runs/run")
