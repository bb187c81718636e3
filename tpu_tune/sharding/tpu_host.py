"""What Linux knows of this machine's TPU. Nothing here starts the TPU or asks the network."""

import contextlib
import os
import re
from pathlib import Path

ROOT = Path("/")

_GOOGLE = "0x1ae0"
# PCI device ids of v2 and v3, v4, v5p, v5e, v6e and v7x. Google's disks and network cards share the vendor.
_TPUS = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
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
