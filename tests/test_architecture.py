import ast
import subprocess
import sys
from pathlib import Path

import tpu_tune

TOP_DOWN = [
    "cli",
    "api",
    "doctor",
    "launch",
    "planning",
    "train",
    "weights",
    "presets",
    "families",
    "model",
    "moe",
    "ops",
    "cost",
    "sharding",
    "cleaning",
    "data",
]


def test_a_folder_imports_only_from_those_below_it():
    package = Path(tpu_tune.__file__).parent
    assert {path.parent.name for path in package.glob("*/*.py")} == set(TOP_DOWN)
    for path in package.glob("*/*.py"):
        above = TOP_DOWN[: TOP_DOWN.index(path.parent.name)]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tpu_tune."):
                assert node.module.split(".")[1] not in above, f"{path} imports {node.module}"


def test_help_and_data_import_nothing_heavy():
    code = (
        "import sys, tpu_tune.data.batches, tpu_tune.cli.main as cli; cli.main(['train', '--help']);"
        "print([m for m in ('jax', 'keras', 'transformers', 'torch', 'tensorflow') if m in sys.modules])"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--lora-rank" in out
    assert out.endswith("[]\n")
