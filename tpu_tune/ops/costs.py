"""The time of kernels and collectives, for which the compiler gives no figure.

The cost model and the pricing of compiled programs both use these.
"""

import math
from dataclasses import dataclass

from tpu_tune.ops.tuning import grouped_tiles
from tpu_tune.sharding.hardware import Chip, Slice

SPLASH_MATMULS = {"fwd": 2, "dq": 3, "dkv": 4}
"""The block-sized matmuls in each of Splash's kernels."""

_SPLASH_EFFICIENCY = 0.5  # The softmax between the matmuls leaves the matrix units idle half of the time.
_MEGABLOX_EFFICIENCY = 0.8
_RECURRENCE_EFFICIENCY = 0.5  # A guess: a small matmul takes as long to load its matrix as to use it.
_CHUNK_SECONDS = 5e-6  # A guess, for starting a loop's few operations.
_HOP_SECONDS = 1e-6
_NETWORK_SECONDS = 1e-4


@dataclass(frozen=True)
class Price:
    """Seconds on one device."""

    compute: float = 0.0
    kernels: float = 0.0
    waiting: float = 0.0
    """For collectives: all of a blocking one, and what compute does not cover of the others."""
    traffic: float = 0.0
    """How long collectives take in all, hidden or not."""
    expert_waiting: float = 0.0
    expert_traffic: float = 0.0
    """The parts of those two that bring tokens to their experts and back."""

    @property
    def seconds(self) -> float:
        return self.compute + self.kernels + self.waiting

    def __add__(self, other: "Price") -> "Price":
        return Price(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, times: float) -> "Price":
        return Price(*(part * times for part in vars(self).values()))


def matmul_seconds(chip: Chip, rows: float, inputs: float, outputs: float, itemsize: int) -> float:
    """At the peak rate. Sizes are padded to the matrix unit, and with few rows it waits for the weights."""
    padded = chip.padded(inputs) * chip.padded(outputs)
    return max(2 * rows * padded / chip.flops, inputs * outputs * itemsize / chip.hbm_bandwidth)


def splash_seconds(
    chip: Chip, matmuls: int, heads: float, tokens: int, head_dim: int, block: int, reach: int
) -> float:
    """`heads` counts those of all rows. A block of queries sees `reach` blocks of keys at most."""
    rows = math.ceil(tokens / block)
    reach = min(reach, rows)
    blocks = reach * (reach + 1) / 2 + (rows - reach) * reach
    width = chip.padded(head_dim)
    return 2 * matmuls * heads * blocks * block**2 * width / (chip.flops * _SPLASH_EFFICIENCY)


def recurrence_seconds(
    chip: Chip, chunk: int, groups: float, heads: float, key_dim: int, value_dim: int, solves: bool
) -> float:
    """The matmuls of one chunk's forward pass. `groups` counts those of all rows, and `heads` a group's."""

    def flops(inputs: int, outputs: float, rows: int = chunk) -> float:
        return 2 * rows * chip.padded(inputs) * chip.padded(outputs)

    values, reads = heads * value_dim, 2 if solves else 1
    total = reads * (flops(key_dim, chunk) + flops(key_dim, values) + heads * flops(chunk, value_dim))
    total += flops(chunk, values, rows=key_dim)
    if solves:  # Two matmuls for each doubling, and a float32 one takes three passes.
        total += heads * 3 * 2 * max(0, math.ceil(math.log2(chunk)) - 1) * flops(chunk, chunk)
    return groups * total / (chip.flops * _RECURRENCE_EFFICIENCY) + _CHUNK_SECONDS


def grouped_seconds(chip: Chip, rows: float, groups: int, inputs: int, outputs: int, itemsize: int) -> float:
    """Megablox on `rows` in all. A tile that two groups share is computed for each of them."""
    tile, tile_inputs, tile_outputs = grouped_tiles(int(rows / groups), inputs, outputs, itemsize)
    visits = math.ceil(rows / tile) + groups - 1
    padded = chip.padded(inputs) * chip.padded(outputs)
    matrix_reads = groups if tile_inputs == inputs else visits
    moved = (
        visits * tile * (inputs * math.ceil(outputs / tile_outputs) + outputs)
        + matrix_reads * inputs * outputs
    )
    return (
        max(2 * visits * tile * padded / chip.flops, moved * itemsize / chip.hbm_bandwidth)
        / _MEGABLOX_EFFICIENCY
    )


def all_to_all_seconds(tpu: Slice, size: float, group: int) -> float:
    """Each device's `size` bytes spread over the group. On a ring of n, a byte makes n / 4 hops."""
    if math.isinf(tpu.chip.link_bandwidth):  # Simulated devices have no links.
        return ring_seconds(tpu, size, group)
    rings = max(1, round(tpu.ring_bandwidth(group) / (2 * tpu.chip.link_bandwidth)))
    return ring_seconds(tpu, size, group) * max(1, group ** (1 / rings) / 4)


def ring_seconds(tpu: Slice, whole_bytes: float, group: int, slices: int = 1) -> float:
    """An all-gather to `whole_bytes`, or a reduce-scatter from them. An all-reduce is one of each.

    Of a group that spans `slices`, only each device's own part crosses between them.
    """
    if slices > 1:
        crossing = network_seconds(tpu, whole_bytes / group * (slices - 1))
        return crossing + ring_seconds(tpu, whole_bytes, group // slices)
    if group == 1:
        return 0.0
    return whole_bytes * (group - 1) / group / tpu.ring_bandwidth(group) + _HOP_SECONDS * math.sqrt(group)


def network_seconds(tpu: Slice, size: float) -> float:
    """For one device to send `size` bytes to other slices."""
    return size / tpu.chip.network_bandwidth + _NETWORK_SECONDS


def permute_seconds(tpu: Slice, size: float) -> float:
    return size / tpu.chip.link_bandwidth + _HOP_SECONDS
