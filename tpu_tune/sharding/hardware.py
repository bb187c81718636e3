"""TPU generations and slices. All figures are for one JAX device."""

import math
import re
from dataclasses import dataclass

from tpu_tune.errors import UserError

GIB = 2**30
_NETWORK_BANDWIDTHS = {"v4": 6.25e9, "v5e": 3.125e9, "v5p": 6.25e9, "v6e": 12.5e9, "v7x": 6.25e9}
_MATMUL_SPEEDUPS = {("v5e", "int8"): 2.0, ("v5p", "int8"): 2.0, ("v6e", "int8"): 1.3, ("v7x", "fp8"): 2.1}


@dataclass(frozen=True)
class Chip:
    name: str
    device_kind: str
    """What JAX calls it."""
    hbm_gib: float
    """What the compiler lets a program use."""
    flops: float
    """bfloat16 operations a second."""
    matmul_share: float
    """The share of those which the compiler counts on for a product of two 8192 × 8192 matrices."""
    hbm_bandwidth: float
    streaming_share: float
    """The share of that bandwidth which the compiler counts on for an elementwise sum of large arrays."""
    link_bandwidth: float
    """Bytes a second over one link, in one direction."""
    clock: float
    """The compiler's `estimated_cycles` a second."""
    matrix_width: int
    """Of the matrix unit (MXU)."""
    torus_dimensions: int
    slice_sizes: tuple[int, ...]
    """The numbers of devices that can be rented, smallest first."""
    cores_in_name: int = 1
    """How many of the N in a name such as v4-N make one device."""
    devices_per_chip: int = 1

    @property
    def streaming_bandwidth(self) -> float:
        return self.hbm_bandwidth * self.streaming_share

    @property
    def network_bandwidth(self) -> float:
        """Bytes a second to other slices; 0 if slices cannot be joined."""
        return _NETWORK_BANDWIDTHS.get(self.name, 0.0)

    def gain(self, format: str | None) -> float:
        """How many times as fast its matmuls are in that 8-bit format, by the compiler's cycles."""
        return _MATMUL_SPEEDUPS.get((self.name, format or ""), 1.0)

    def padded(self, size: float) -> int:
        """A matmul's dimension, as the matrix unit sees it."""
        return math.ceil(size / self.matrix_width) * self.matrix_width


def _sizes(first: int, last: int, *smaller: int) -> tuple[int, ...]:
    """`smaller`, and then the powers of two from `first` to `last`."""
    return (*smaller, *(2**n for n in range(first.bit_length() - 1, last.bit_length())))


# fmt: off
_CHIPS = (
    Chip("v2", "TPU v2", 7.48, 23e12, 0.98, 358e9, 0.50, 62e9, 0.70e9, 128, 2, _sizes(32, 512, 8), 1, 2),
    Chip("v3", "TPU v3", 15.48, 62e12, 0.96, 450e9, 0.53, 70e9, 0.94e9, 128, 2, _sizes(32, 2048, 8), 1, 2),
    Chip("v4", "TPU v4", 30.75, 275e12, 0.93, 1230e9, 0.39, 45e9, 1.05e9, 128, 3, _sizes(4, 4096), 2),
    Chip("v5e", "TPU v5 lite", 15.75, 197e12, 0.88, 820e9, 0.32, 45e9, 1.50e9, 128, 2, _sizes(4, 256, 1)),
    Chip("v5p", "TPU v5", 95.74, 459e12, 0.90, 2765e9, 0.24, 90e9, 1.75e9, 128, 3, _sizes(4, 4096), 2),
    Chip("v6e", "TPU v6 lite", 31.25, 920e12, 0.70, 1640e9, 0.24, 90e9, 1.75e9, 256, 2, _sizes(4, 256, 1)),
    Chip("v7x", "TPU7x", 94.75, 1155e12, 0.80, 3700e9, 0.48, 100e9, 2.20e9, 256, 3, _sizes(8, 8192), 1, 2),
)
# fmt: on
CHIPS = {chip.name: chip for chip in _CHIPS}
_OTHER_NAMES = {"v5litepod": "v5e", "tpu7x": "v7x"}


@dataclass(frozen=True)
class Slice:
    chip: Chip
    devices: int
    count: int = 1
    """How many such slices work together."""

    @property
    def all_devices(self) -> int:
        return self.devices * self.count

    @property
    def label(self) -> str:
        return self.name if self.count == 1 else f"{self.count} × {self.name}"

    @property
    def is_tpu(self) -> bool:
        return self.chip.name in CHIPS

    @property
    def name(self) -> str:
        return f"{self.chip.name}-{self.devices * self.chip.cores_in_name}"

    @property
    def hbm_bytes(self) -> float:
        return self.chip.hbm_gib * GIB

    @property
    def torus(self) -> tuple[int, ...]:
        """Chips along each dimension: as near to a square or a cube as powers of two come."""
        chips, sides = self.devices // self.chip.devices_per_chip, [1] * self.chip.torus_dimensions
        while math.prod(sides) < chips:
            sides[sides.index(min(sides))] *= 2
        return tuple(sides) if sides == [2, 2, 1] else tuple(sorted(sides))

    def ring_bandwidth(self, group: int) -> float:
        """Bytes a second that each device of a collective's `group` can take in.

        A pair shares one link. A larger group forms a ring that runs both ways, and a group that is large
        enough to fill a plane or a cube of the torus has one such ring for each dimension.
        """
        if group <= 2:
            return self.chip.link_bandwidth
        rings = min(self.chip.torus_dimensions, max(1, int(math.log(group, 4) + 1e-9)))
        return 2 * rings * self.chip.link_bandwidth


def parse_slice(name: str, count: int = 1) -> Slice:
    """`count` slices of a name such as v5e-8. A generation alone means its smallest slice."""
    match = re.fullmatch(r"([a-z0-9]+)(?:-(\d{1,6}))?", name.strip().lower())
    chip = CHIPS.get(_OTHER_NAMES.get(match[1], match[1])) if match else None
    if not match or not chip:
        raise UserError(
            f"Unknown TPU '{name}'. Give a name such as v5e-8; the generations are {', '.join(CHIPS)}."
        )
    if count > 1 and not chip.network_bandwidth:
        raise UserError(f"{chip.name} slices cannot be joined. Drop --slices, and take a larger slice.")
    slices = [Slice(chip, devices, count) for devices in chip.slice_sizes]
    for candidate in slices:
        if not match[2] or candidate.devices * chip.cores_in_name == int(match[2]):
            return candidate
    raise UserError(f"There is no slice '{name}'. Choose from: {', '.join(s.name for s in slices)}.")


def stand_in(platform: str, memory_bytes: float) -> Chip:
    """A CPU or GPU as a chip. Its rates are typical ones: enough to rank candidates, not to time them."""
    flops, bandwidth, link = (1e11, 2e10, math.inf) if platform == "cpu" else (3e14, 2e12, 1e11)
    return Chip(platform, platform, memory_bytes / GIB, flops, 0.9, bandwidth, 0.5, link, 1e9, 1, 1, ())


def chip_of(device_kind: str) -> Chip | None:
    """JAX has two spellings for some, such as "TPU v5 lite" and "TPU v5e"."""
    return next((c for c in CHIPS.values() if device_kind in (c.device_kind, f"TPU {c.name}")), None)
