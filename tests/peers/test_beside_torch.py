"""Colab and Kaggle hold torch's TPU backends, which set libtpu's flags or take the chip when imported."""

import subprocess
import sys

import pytest

from tests.support.processes import users_environment

SWITCHES = ("USE_TORCH_XLA", "TORCH_DEVICE_BACKEND_AUTOLOAD")
PROGRAM = """
import sys
import transformers  # A program may well do this first.
import tpu_tune
print(tpu_tune.inspect_data(sys.argv[1], [{"prompt": "Who?", "response": "The fox."}]))
import accelerate  # Whichever library comes to import it, and torch with it.
print("Imported:", [name for name in ("torch_xla", "torch_tpu") if name in sys.modules])
"""


@pytest.fixture
def backends(tmp_path):
    """accelerate and transformers look for torch_xla, and torch itself loads torch_tpu."""
    files = {
        "torch_xla/__init__.py": "",
        "torch_xla/core/xla_model.py": "",
        "torch_xla-2.8.0.dist-info/METADATA": "Name: torch_xla\nVersion: 2.8.0\n",
        "torch_tpu/__init__.py": "def load(): pass",
        "torch_tpu-0.2.0.dist-info/METADATA": "Name: torch_tpu\nVersion: 0.2.0\n",
        "torch_tpu-0.2.0.dist-info/entry_points.txt": "[torch.backends]\ntorch_tpu = torch_tpu:load\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_loading_a_tokenizer_imports_neither(llama, backends):
    environment = {name: value for name, value in users_environment().items() if name not in SWITCHES}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, llama],
        cwd=backends,
        env=environment | {"XDG_CACHE_HOME": str(backends / "cache")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "The fox." in done.stdout
    assert done.stdout.endswith("Imported: []\n")
