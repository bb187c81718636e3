import importlib.util

import jax
import pytest

from tpu_tune import UserError
from tpu_tune.sharding import tpu_host
from tpu_tune.sharding.devices import find_devices


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A cloud VM's /sys and /proc, with Google's network card and no TPU yet."""
    monkeypatch.setattr(tpu_host, "ROOT", tmp_path)
    add_device(tmp_path, "0x0042")
    return tmp_path


def add_device(root, kind):
    folder = root / "sys/bus/pci/devices" / kind
    folder.mkdir(parents=True)
    (folder / "vendor").write_text("0x1ae0\n")
    (folder / "device").write_text(f"{kind}\n")


def test_an_absent_tpu(machine):
    with pytest.raises(UserError, match="this machine has none"):
        find_devices("tpu")


def test_a_tpu_without_its_library(machine, monkeypatch):
    add_device(machine, "0x0063")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install -U 'jax\[tpu\]'"):
        find_devices("tpu")


@pytest.mark.parametrize("device", ["tpu", "auto"])
def test_a_tpu_that_another_process_holds(machine, monkeypatch, device):
    add_device(machine, "0x0063")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: object())
    (machine / "proc/99999999/fd").mkdir(parents=True)
    (machine / "proc/99999999/comm").write_text("python3\n")
    (machine / "proc/99999999/fd/7").symlink_to("/dev/vfio/0")
    jax.config.update("jax_platforms", None)
    try:
        with pytest.raises(UserError, match=r"held by another process: python3 \(pid 99999999\)"):
            find_devices(device)
    finally:
        jax.config.update("jax_platforms", "cpu")


def test_no_other_device_is_taken_in_silence():
    with pytest.raises(UserError, match="no gpu device"):
        find_devices("gpu")
    with pytest.raises(UserError, match="already started in this process with 8"):
        find_devices(simulate=16)
    with pytest.raises(UserError, match="Drop one"):
        find_devices("tpu", simulate=8)
