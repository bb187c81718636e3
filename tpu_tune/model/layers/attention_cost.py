"""What attention costs on one device, whichever projections make its queries, keys and values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tpu_tune.model.layers.cost import DeviceShare, Matmul, SublayerCost
from tpu_tune.ops import costs, tuning


@dataclass(frozen=True)
class LocalHeads:
    """One device's."""

    count: int
    kv_count: float
    key_dim: int
    value_dim: int
    window: int | None


def attention_cost(
    device: DeviceShare, heads: LocalHeads, matmuls: Sequence[Matmul], other_values: float
) -> SublayerCost:
    """The factors count the trips to HBM or the copies of an array, as fitted to the compiler.

    `other_values` counts what is saved with the queries, keys and values, such as gates or latents.
    """
    lanes = tuning.LANES if device.tpu.is_tpu else 1  # A TPU pads a narrow head to whole lanes.
    key_bytes, value_bytes = (
        device.tokens * device.itemsize * max(size, lanes) for size in (heads.key_dim, heads.value_dim)
    )
    query_bytes = device.tokens * device.itemsize * heads.count * heads.key_dim
    attended_heads = device.rows * math.ceil(heads.count / device.seq_axis)  # Each of them has whole rows.
    is_fused = tuning.has_fused_attention(device.tpu, device.itemsize)
    score_bytes = 0 if is_fused else 4 * attended_heads * device.seq_len**2
    score_traffic = 0 if is_fused else 11 * device.tokens * device.seq_len * heads.count
    streamed = 11 * (heads.count + heads.kv_count) * (key_bytes + value_bytes) / 2
    return SublayerCost(
        matmuls=tuple(matmuls),
        saved_bytes={
            "qkv": (heads.count + heads.kv_count) * key_bytes
            + heads.kv_count * value_bytes
            + other_values * device.itemsize,
            "attention": heads.count * value_bytes,
            "others": 2 * query_bytes + 2 * score_bytes,
        },
        working_bytes=2 * query_bytes + 3 * score_bytes,
        streamed_bytes=streamed * device.streaming_passes + score_traffic,
        kernels=costs.Price(kernels=attended_heads * _seconds_a_head(device, heads, is_fused)),
        collective_seconds=_sequence_parallel_seconds(device, heads),
    )


def _seconds_a_head(device: DeviceShare, heads: LocalHeads, is_fused: bool) -> float:
    """Half of the matmuls are as wide as the keys, and half as the values."""
    chip, tokens, runs_twice = device.tpu.chip, device.seq_len, device.recomputes("attention")
    sizes = heads.key_dim, heads.value_dim
    if not is_fused:  # Two matmuls forward and four backward, and the scores again unless they are saved.
        matmuls = 7 if device.recomputes("others") else 6
        if runs_twice:
            matmuls += 1
        return (
            matmuls * sum(costs.matmul_seconds(chip, tokens, tokens, n, device.itemsize) for n in sizes) / 2
        )
    matmuls = sum(costs.SPLASH_MATMULS.values()) + (costs.SPLASH_MATMULS["fwd"] if runs_twice else 0)
    block = tuning.splash_block(tokens, heads.key_dim)
    reach = math.ceil((heads.window or tokens) / block) + 1
    return sum(costs.splash_seconds(chip, matmuls, 1, tokens, size, block, reach) for size in sizes) / 2


def _sequence_parallel_seconds(device: DeviceShare, heads: LocalHeads) -> float:
    """The kernel's inputs and output change hands forward, backward, and once more to be recomputed."""
    devices = device.seq_axis
    if devices == 1:
        return 0
    sent_kv_heads = max(heads.kv_count, devices) if heads.count % devices == 0 else heads.count
    size = (heads.count + sent_kv_heads) * (heads.key_dim + heads.value_dim) * device.tokens * device.itemsize
    return 3 * costs.all_to_all_seconds(device.tpu, size, devices)
