"""The time of kernels and collectives, for which the compiler gives no figure.

The cost model and the pricing of compiled programs both use these.
"""

import math
from dataclasses import astuple, dataclass

from tpu_tune.cost.hardware import Chip, Slice

SPLASH_MATMULS = {"fwd": 2, "dq": 3, "dkv": 4}
"""The block-sized matmuls in each of Splash's kernels."""

_SPLASH_EFFICIENCY = 0.5  # The softmax between the matmuls leaves the matrix units idle half of the time.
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
    width = math.ceil(head_dim / chip.matrix_width) * chip.matrix_width
    return 2 * matmuls * heads * blocks * block**2 * width / (chip.flops * _SPLASH_EFFICIENCY)


def ring_seconds(tpu: Slice, whole_bytes: float, group: int) -> float:
    """An all-gather to `whole_bytes`, or a reduce-scatter from them. An all-reduce is one of each."""
    if group == 1:
        return 0.0
    return whole_bytes * (group - 1) / group / tpu.ring_bandwidth(group) + _HOP_SECONDS * math.sqrt(group)


def permute_seconds(tpu: Slice, size: float) -> float:
    return size / tpu.chip.link_bandwidth + _HOP_SECONDS
