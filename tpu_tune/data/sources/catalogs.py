"""Fetches a TFDS or Hugging Face dataset: `tfds:NAME[:SPLIT]` and `hf:NAME[[:CONFIG]:SPLIT]`.

A subprocess writes the split to the cache as JSON Lines, so this process never imports TensorFlow.
"""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

from tpu_tune.console.display import say
from tpu_tune.data.sources.listing import find_files
from tpu_tune.data.sources.python_objects import FILE
from tpu_tune.errors import UserError
from tpu_tune.storage.folders import cached, key_of

_NEEDS = {
    "tfds": {"tensorflow_datasets": "tfds", "importlib_resources": "tfds", "tensorflow": "tensorflow"},
    "hf": {"datasets": "datasets"},
}
"""The modules that each catalog needs, and the extras that install them."""


def is_named(name: str) -> bool:
    """Whether `name` names a dataset in a catalog, and not a path or an address."""
    return name.startswith(("tfds:", "hf:")) and "://" not in name


def fetch(name: str) -> Path:
    """The cached JSON Lines file of a split, which is downloaded the first time."""
    kind, dataset, config, split = _parse(name)
    is_folder = kind == "hf" and Path(dataset).is_dir()
    state = [(file.url, file.version) for file in find_files(dataset)[0]] if is_folder else None

    def make(folder: Path) -> None:
        _check_libraries(name, kind)
        say(f"Fetching {name}, once.")
        command = [sys.executable, "-m", "tpu_tune.data.sources.catalog_worker", kind, dataset, config, split]
        off_the_accelerator = {
            "JAX_PLATFORMS": "cpu",
            "CUDA_VISIBLE_DEVICES": "",
            "TF_CPP_MIN_LOG_LEVEL": "3",
        }
        done = subprocess.run(
            [*command, folder / FILE], env=os.environ | off_the_accelerator, stdout=subprocess.PIPE, text=True
        )
        if done.returncode:
            reason = done.stdout.strip() or f"its process ended with code {done.returncode}"
            raise UserError(f"Cannot fetch {name}: {reason}\nCheck the name, the split and the network.")

    key = key_of([kind, dataset, config, split, state, kind == "tfds" and os.environ.get("TFDS_DATA_DIR")])
    return cached("catalogs", key, make, adopts=True) / FILE


def _check_libraries(name: str, kind: str) -> None:
    missing = {
        module: extra for module, extra in _NEEDS[kind].items() if not importlib.util.find_spec(module)
    }
    if missing:
        extras = ",".join(dict.fromkeys(missing.values()))
        raise UserError(f"{name} needs {', '.join(missing)}. Run: pip install 'tpu-tune[{extras}]'")


def _parse(name: str) -> tuple[str, str, str, str]:
    """The catalog, dataset, config and split.

    The colons of a slice, `train[:10%]`, and of a version, `imdb_reviews:1.0.0`, separate nothing.
    """
    kind, dataset, *rest = re.split(r":(?![^\[]*\])(?![\d*]+\.[\d*]+\.)", name)
    if not dataset or not all(rest) or len(rest) > (2 if kind == "hf" else 1):
        raise UserError(
            f"Write {name} as tfds:NAME:SPLIT or hf:NAME:CONFIG:SPLIT. The split may be left out."
        )
    config = rest[0] if len(rest) == 2 else ""
    split = rest[-1] if rest else "train"
    return kind, dataset, config, split
