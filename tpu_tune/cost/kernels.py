"""The time of kernels and collectives, for which the compiler gives no figure.

The cost model and the pricing of compiled programs both use these.
"""

import math
from dataclasses import astuple, dataclass

from tpu_tune.cost.hardware import Chip, Slice
from tpu_tune.cost.tuning import grouped_tiles

SPLASH_MATMULS = {"fwd": 2, "dq": 3, "dkv": 4}
"""The block-sized matmuls in each of Splash's kernels."""

_SPLASH_EFFICIENCY = 0.5  # The softmax between the matmuls leaves the matrix units idle half of the time.
_MEGABLOX_EFFICIENCY = 0.8
_HOP_SECONDS = 1e-6


@dataclass(frozen=True)
class Price:
    """Seconds on one device."""

    compute: float = 0.0
    kernels: float = 0.0
    waiting: float = 0.0
    """For collectives: all of a blocking one, and what compute does not cover of the others."""
    traffic: float = 0.0
    """How long collectives take in all, hidden or not."""

    @property
    def seconds(self) -> float:
        return self.compute + self.kernels + self.waiting

    def __add__(self, other: "Price") -> "Price":
        return Price(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> "Price":
        return Price(*(part * times for part in astuple(self)))


def splash_seconds(
    chip: Chip, matmuls: int, heads: float, tokens: int, head_dim: int, block: int, reach: int
) -> float:
    """`heads` counts those of all rows. A block of queries sees `reach` blocks of keys at most."""
    blocks = sum(min(row + 1, reach) for row in range(math.ceil(tokens / block)))
    width = chip.padded(head_dim)
    return 2 * matmuls * heads * blocks * block**2 * width / (chip.flops * _SPLASH_EFFICIENCY)


def grouped_seconds(chip: Chip, rows: float, groups: int, inputs: int, outputs: int, width: int) -> float:
    """Megablox on `rows` in all. A tile that two groups share is computed for each of them."""
    tile, tile_inputs, tile_outputs = grouped_tiles(int(rows / groups), inputs, outputs, width)
    visits = math.ceil(rows / tile) + groups - 1
    padded = chip.padded(inputs) * chip.padded(outputs)
    matrix_reads = groups if tile_inputs == inputs else visits
    moved = (
        visits * tile * (inputs * math.ceil(outputs / tile_outputs) + outputs)
        + matrix_reads * inputs * outputs
    )
    return (
        max(2 * visits * tile * padded / chip.flops, moved * width / chip.hbm_bandwidth)
        / _MEGABLOX_EFFICIENCY
    )


def all_to_all_seconds(tpu: Slice, size: float, group: int) -> float:
    """Each device's `size` bytes spread over the group. On a ring of n, a byte makes n / 4 hops."""
    rings = max(1, round(tpu.ring_bandwidth(group) / (2 * tpu.chip.link_bandwidth)))
    return ring_seconds(tpu, size, group) * max(1, group ** (1 / rings) / 4)


def ring_seconds(tpu: Slice, whole_bytes: float, group: int) -> float:
    """An all-gather to `whole_bytes`, or a reduce-scatter from them. An all-reduce is one of each."""
    if group == 1:
        return 0.0
    return whole_bytes * (group - 1) / group / tpu.ring_bandwidth(group) + _HOP_SECONDS * math.sqrt(group)


def permute_seconds(tpu: Slice, size: float) -> float:
    return size / tpu.chip.link_bandwidth + _HOP_SECONDS
