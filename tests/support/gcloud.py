"""A fake `gcloud compute tpus tpu-vm`. Each worker is a folder under $FAKE_TPU, which is its home.

It takes only flags that the generally available commands have in gcloud's reference.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

REFERENCE = {
    "describe": ("--zone", "--project", "--format"),
    "ssh": ("--zone", "--project", "--worker", "--command", "--internal-ip"),
    "scp": ("--zone", "--project", "--worker", "--internal-ip"),
    "create": ("--zone", "--accelerator-type", "--version", "--spot"),
    "delete": ("--zone", "--quiet"),
}
SWITCHES = ("--internal-ip", "--spot", "--quiet")


def main(words):
    root = Path(os.environ["FAKE_TPU"])
    with (root / "calls").open("a") as calls:
        calls.write(json.dumps(words) + "\n")
    assert words[:3] == ["compute", "tpus", "tpu-vm"]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("names", nargs=2 if words[3] == "scp" else 1)
    for flag in REFERENCE[words[3]]:
        parser.add_argument(flag, action="store_true" if flag in SWITCHES else "store")
    given, about = parser.parse_args(words[4:]), json.loads((root / "tpu.json").read_text())
    name, _, target = given.names[-1].partition(":")
    if (name, given.zone) != (about["name"], about["zone"]):
        sys.exit("ERROR: (gcloud.compute.tpus.tpu-vm) NOT_FOUND")
    homes = sorted(root.glob("worker*"))
    if words[3] == "describe":
        print(json.dumps(about | {"networkEndpoints": [{}] * len(homes)}))
        return 0
    if words[3] in ("create", "delete"):
        return 0
    if words[3] == "scp" and given.worker == "all" and len(homes) > 1 and (root / "agent").is_file():
        key = (Path.home() / ".ssh/google_compute_engine.pub").read_text().split()[1]
        if key not in (root / "agent").read_text():
            sys.exit("ERROR: (gcloud.compute.tpus.tpu-vm.scp) The SSH key is not present in the ssh-agent.")
    codes = [0]
    for home in homes if given.worker == "all" else [homes[int(given.worker or 0)]]:
        if words[3] == "scp":
            shutil.copy(given.names[0], home / target)
        else:
            kept = {
                k: v
                for k, v in os.environ.items()
                if not k.startswith(("HF_TOKEN", "KAGGLE_API_TOKEN", "KAGGLE_KEY", "PYTHONPATH"))
            }
            codes.append(
                subprocess.run(
                    ["bash", "-c", given.command], cwd=home, env=kept | {"HOME": str(home)}
                ).returncode
            )
    return max(codes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
