"""What Linux knows of this machine's TPU. Nothing here starts the TPU."""

import contextlib
import os
import re
from pathlib import Path

import requests

from tpu_tune.console.display import warn
from tpu_tune.errors import UserError

ROOT = Path("/")

_GOOGLE = "0x1ae0"
# PCI device ids of v2 and v3, v4, v5p, v5e, v6e, v7x, 8i and 8t. Google's disks and network cards share the
# vendor.
_TPUS = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x0083", "0x007c")
_CHIP_FILE = re.compile(r"/dev/(accel|vfio/)\d+")


def chips() -> int:
    """How many TPU devices are on the PCI bus."""
    count = 0
    for device in (ROOT / "sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "device"))
            count += vendor == _GOOGLE and kind in _TPUS
    return count


def holder() -> str | None:
    """Another process that has a TPU open. Gives its name but not its arguments, which may hold secrets."""
    for process in (ROOT / "proc").glob("[0-9]*"):
        if process.name == str(os.getpid()):
            continue
        with contextlib.suppress(OSError):
            if any(_CHIP_FILE.fullmatch(str(fd.readlink())) for fd in (process / "fd").iterdir()):
                return f"{(process / 'comm').read_text().strip()} (pid {process.name})"
    return None


def has_other_hosts() -> bool:
    """Whether this TPU is part of a slice of several hosts, or of several slices."""
    if os.environ.get("MEGASCALE_NUM_SLICES", "1") not in ("", "1"):
        return True
    if workers := _listed_workers():
        return "," in workers
    if "TPU_SKIP_MDS_QUERY" in os.environ:
        return False
    # A Cloud TPU VM tells only its metadata service, which libtpu is about to ask as well.
    service = os.environ.get("GCE_METADATA_IP", "metadata.google.internal")

    def attribute(name: str) -> str:
        address = f"http://{service}/computeMetadata/v1/instance/attributes/{name}"
        answer = requests.get(address, headers={"Metadata-Flavor": "Google"}, timeout=5)
        return answer.text if answer.ok else ""

    try:
        slices = re.search(r"MEGASCALE_NUM_SLICES: '?(\d+)", attribute("tpu-env"))
        return "," in attribute("worker-network-endpoints") or bool(slices and int(slices[1]) > 1)
    except requests.RequestException:
        warn(
            "cannot learn whether this TPU has other hosts, so it runs alone. If it has, give --coordinator."
        )
        return False


def _listed_workers() -> str | None:
    """The slice's hosts, with commas between them, from the places and in the order that JAX looks."""
    if not (file := os.environ.get("TPU_PROCESS_ADDRESSES_PATH")):
        return os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    try:
        if workers := Path(file).read_text(encoding="utf-8", errors="replace").strip():
            return workers
        problem = "It is empty"
    except OSError as error:
        problem = str(error.strerror)
    raise UserError(
        f"Cannot learn the TPU's hosts from {file}: {problem}. Correct or unset TPU_PROCESS_ADDRESSES_PATH."
    )


def environment_without_chips() -> dict[str, str]:
    """For a process that only compiles. On a TPU VM, the variables left out describe its chips."""
    return {
        k: v
        for k, v in os.environ.items()
        if k == "TPU_LIBRARY_PATH" or not k.startswith(("TPU_", "MEGASCALE_"))
    }
