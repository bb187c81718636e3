import importlib.util
import json
import shutil

import pytest

from tpu_tune.cli.main import main
from tpu_tune.doctor import checks
from tpu_tune.sharding import tpu_host


def test_this_machine(capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    assert main(["doctor", "--json"]) == 0
    out = capsys.readouterr().out
    found = {check["check"]: check["found"] for check in json.loads(out)["checks"]}
    assert (found["Devices"], found["Hugging Face"]) == ("1 × cpu", "credentials present")
    assert "made-up-token" not in out
    if importlib.util.find_spec("libtpu"):
        assert found["Kernels"] == "Splash attention and Megablox compile for the TPU v5 lite"


def test_each_problem_comes_with_its_fix(capsys, monkeypatch, tmp_path):
    real, usage = checks._version, shutil.disk_usage(tmp_path)
    wrong = {"libtpu": "0.0.17", "keras": "3.16.0", "tokenizers": "1.0.0"}
    monkeypatch.setattr(checks, "_version", lambda name: wrong.get(name) or real(name))
    monkeypatch.setattr(tpu_host, "holder", lambda: "python3 (pid 7)")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=99))
    (tmp_path / "jax.py").write_text("raise ImportError('broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(SystemExit, match="1"):
        main(["doctor", "--json"])
    problems = {
        c["check"]: c for c in json.loads(capsys.readouterr().out)["checks"] if c["state"] == "problem"
    }
    assert problems.keys() >= {*wrong, "TPU in use", "Kernels", "Disk for runs"}
    assert all(problem["fix"] for problem in problems.values())
    assert "jax[tpu]" in problems["libtpu"]["fix"]
    assert "<3.16" in problems["keras"]["fix"]
    assert problems["Kernels"]["found"] == "ImportError: broken"
