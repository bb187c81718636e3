import dataclasses
import importlib.util
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

from tpu_tune import UserError
from tpu_tune.config.settings import HostSettings
from tpu_tune.sharding import hosts, tpu_host
from tpu_tune.sharding.devices import find_devices
from tpu_tune.sharding.mesh import make_mesh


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
    with pytest.raises(UserError, match=r"pip install -U 'jax\[tpu\]<[\d.]+,>="):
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


@pytest.mark.parametrize(
    ("environment", "attributes", "expected"),
    [
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, None, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, None, True),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, None, True),
        ({}, {"worker-network-endpoints": "a:0:10.0.0.2"}, False),
        ({}, {"worker-network-endpoints": "a:0:10.0.0.2,b:1:10.0.0.3"}, True),
        ({}, {"worker-network-endpoints": "a", "tpu-env": "MEGASCALE_NUM_SLICES: '2'"}, True),
    ],
)
def test_a_slice_joins_its_hosts_by_itself(monkeypatch, environment, attributes, expected):
    def get(address, **options):
        return types.SimpleNamespace(ok=True, text=attributes.get(address.rpartition("/")[2], ""))

    joined = []
    monkeypatch.setattr(tpu_host.requests, "get", get)
    monkeypatch.setattr(tpu_host, "os", types.SimpleNamespace(environ=environment))
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: joined.append(options))
    hosts.join(HostSettings(), on_tpu=True)
    assert bool(joined) == expected


def test_slices_are_crossed_by_the_batch_axis_first():
    @dataclasses.dataclass(frozen=True)
    class Chip:
        id: int
        slice_index: int
        coords: tuple
        platform, device_kind, core_on_chip, process_index = "tpu", "TPU v5 lite", 0, 0

    chips = [Chip(n, n // 4, (n % 2, n // 2 % 2, 0)) for n in range(16)]
    mesh = make_mesh({"batch": 2, "fsdp": 4, "model": 2}, chips)
    slices = np.vectorize(lambda chip: chip.slice_index)(mesh.devices)[:, 0]
    assert slices.squeeze().tolist() == [[[0, 0], [0, 0], [1, 1], [1, 1]], [[2, 2], [2, 2], [3, 3], [3, 3]]]
    with pytest.raises(UserError, match="cannot span 4 slices"):
        make_mesh({"fsdp": 2, "model": 8}, chips)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
def test_simulated_devices_have_threads_to_spare():
    """With only 8, the step of Olmo 3 in tests/train/test_simulation.py deadlocks."""
    names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    assert names.count("tf_XLAEigen") >= 2 * 8
