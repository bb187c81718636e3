"""The sizes and the cost of bringing tokens to experts. The layer takes its choices from here."""

import math
from typing import Literal

from tpu_tune.cost import kernels
from tpu_tune.cost.hardware import Slice, chip_of
from tpu_tune.cost.tuning import has_kernels

Exchange = Literal["all_to_all", "gather"]

_HEADROOM = 2
"""A device's buffer holds this many times the mean load."""


def overflow_rounds(experts: int, top_k: int, devices: int) -> int:
    """Into how many parts the tokens must be cut so that no routing can overflow the buffer."""
    return math.ceil(min(devices, experts / top_k) / _HEADROOM)


def buffer_rows(tokens: int, experts: int, top_k: int, devices: int) -> int:
    """The most that one round can send to one device: each token to each of its experts there."""
    return (
        math.ceil(tokens / overflow_rounds(experts, top_k, devices))
        * devices
        * min(top_k, experts // devices)
    )


def choose_exchange(device_kind: str, top_k: int, devices: int) -> Exchange:
    """Only a TPU has a ragged all-to-all. Elsewhere it would gather more than the other way does."""
    chip = chip_of(device_kind)
    if chip is None or not has_kernels(device_kind):
        return "gather"
    ways: tuple[Exchange, ...] = ("all_to_all", "gather")
    return min(ways, key=lambda way: sum(exchange_seconds(Slice(chip, devices), way, 2**24, top_k, devices)))


def exchange_seconds(
    tpu: Slice, way: Exchange, token_bytes: float, top_k: int, devices: int
) -> tuple[float, float]:
    """Seconds on the links and in HBM, to send one device's `token_bytes` to the experts and back."""
    streaming = tpu.chip.streaming_bandwidth
    routed = token_bytes * top_k
    if devices == 1:
        return 0.0, 4 * routed / streaming
    if way == "all_to_all":
        return 2 * kernels.all_to_all_seconds(tpu, routed, devices), (4 + _HEADROOM + 1) * routed / streaming
    # The sums come back in float32, and every token's every choice is looked at on every device.
    return 3 * kernels.ring_seconds(tpu, token_bytes * devices, devices), (
        _HEADROOM + 3 * devices
    ) * routed / streaming
