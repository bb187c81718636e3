"""The hardware that a program is built for. It picks the kernels, so a CPU can build a TPU's program."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from tpu_tune.sharding.hardware import Slice


@dataclass(frozen=True)
class Target:
    platform: str
    device_kind: str
    slice_devices: int = 1
    slices: int = 1
    compute_capability: int = 0
    """A GPU's major version."""
    simulated: bool = False
    """Whether CPU devices run this TPU's program: kernels are interpreted, and its compiler is not there."""

    @classmethod
    def of_devices(cls, devices: Iterable[Any]) -> "Target":
        devices = list(devices)
        first, slices = devices[0], slice_count(devices)
        major = str(getattr(first, "compute_capability", "")).partition(".")[0]
        capability = int(major) if major.isdecimal() else 0
        return cls(first.platform, first.device_kind, len(devices) // slices, slices, capability)

    @classmethod
    def of_mesh(cls, mesh: Mesh | None) -> "Target":
        """Without a mesh, JAX's default device."""
        return cls.of_devices(mesh.devices.flat if mesh else jax.devices()[:1])

    @classmethod
    def of_slice(cls, tpu: Slice, simulated: bool = False) -> "Target":
        return cls("tpu", tpu.chip.device_kind, tpu.devices, tpu.count, simulated=simulated)

    @property
    def is_tpu(self) -> bool:
        return self.platform == "tpu"

    def __str__(self) -> str:
        devices = f"{self.slice_devices * self.slices} × {self.device_kind}"
        return f"{devices} (simulated on the CPU)" if self.simulated else devices


def slice_count(devices: Iterable[Any]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1
