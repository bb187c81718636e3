"""A TPU's workers as folders, behind the fake gcloud."""

import json
import os
import shutil
import sys
from pathlib import Path

import tpu_tune
from tests.support import gcloud

# In place of uv: the wheel is unpacked, and its needs come from this environment.
UV = f"""#!/bin/sh
mkdir -p venv/bin && rm -rf venv/site && {sys.executable} -m zipfile -e job/*.whl venv/site
printf '#!/bin/sh\\nPYTHONPATH="%s/venv/site" exec {sys.executable} "$@"\\n' "$PWD" > venv/bin/python
chmod +x venv/bin/python
"""


# In place of `tpu-tune train`, for tests of launch alone. With `steps`, it ends at once.
TRAINER = """
import json, os, signal, sys, time
config = open(sys.argv[2]).read()
signal.signal(signal.SIGTERM, lambda *_: (print("Stopped"), sys.exit(143)))
names = "XDG_CACHE_HOME", "HF_HUB_CACHE", "KAGGLEHUB_CACHE"
print(json.dumps({name: os.environ.get(name) for name in names}))
print("Training", flush=True)
if "\\nsteps: null" in config:
    time.sleep(300)
"""


def without_training(folder):
    """A folder for PYTHONPATH, with all of tpu_tune but its command line, which is `TRAINER`."""
    (folder / "tpu_tune/cli").mkdir(parents=True)
    (folder / "tpu_tune/cli/main.py").write_text(TRAINER)
    for part in Path(tpu_tune.__file__).parent.iterdir():
        if part.name != "cli":
            (folder / "tpu_tune" / part.name).symlink_to(part)
    return folder


def executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def fake_cloud(folder, monkeypatch, name, zone):
    """Gives the function that creates the TPU."""
    executable(folder / "bin/gcloud", f'#!/bin/sh\nexec {sys.executable} -S -P {gcloud.__file__} "$@"\n')
    executable(folder / "bin/ssh-add", '#!/bin/sh\nexec cat "$FAKE_TPU/agent"\n')
    monkeypatch.setenv("PATH", f"{folder / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_TPU", str(root := folder / "tpu"))

    def create(workers, state="READY", has_uv=True, installs=None, **about):
        """`installs` is a folder that stands in for the wheel. `about` adds to the TPU's description."""
        uv = UV.replace(f"{sys.executable} -m zipfile -e job/*.whl", f"ln -s {installs}") if installs else UV
        shutil.rmtree(root, ignore_errors=True)
        for number in range(workers):
            (root / f"worker{number}").mkdir(parents=True)
            if has_uv:
                executable(root / f"worker{number}/.tpu-tune/tools/bin/uv", uv)
        (root / "tpu.json").write_text(json.dumps({"name": name, "zone": zone, "state": state} | about))
        return root

    return create
