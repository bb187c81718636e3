"""Chooses the cache's size, from the devices' total memory and what they hold."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from tpu_tune.console.display import byte_size
from tpu_tune.errors import UserError
from tpu_tune.generation.cache import CacheSize, Setup, cache_shapes
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.cpu_matrices import copied_paths
from tpu_tune.model.execution import Execution
from tpu_tune.model.weight_table import weights
from tpu_tune.ops.tuning import most_slots, prefill_widths
from tpu_tune.sharding import hosts
from tpu_tune.sharding.devices import host_memory, is_out_of_memory
from tpu_tune.sharding.mesh import row_shards

_SHORTEST = 512
_USUAL_SHARE = 0.75
"""Of the memory beside the weights, what the engine takes unless a batch size asks for more."""
_LOGIT_COPIES = 4
_ACTIVATION_COPIES = 32
"""Of the residual stream. An MLP's hidden activations take most."""


def cache_length(config: ModelConfig, longest: int) -> int:
    """For sequences of up to `longest` tokens. Powers of two keep the programs few."""
    return min(max(_SHORTEST, 1 << (longest - 1).bit_length()), config.max_positions)


def free_bytes(mesh: Mesh, params: Mapping[str, Any]) -> int:
    """Each device's total memory, less its share of `params`, or less all that it holds if that is more, as
    with an optimizer's state. All hosts must call this."""
    in_use = (mesh.local_devices[0].memory_stats() or {}).get("bytes_in_use", 0)
    return min(hosts.gather(_device_bytes(mesh) - max(in_use, _bytes_on_each_device(params.values()))))


def choose_size(
    config: ModelConfig,
    execution: Execution,
    free: float,
    longest: int,
    sequences: int,
    batch_size: int | None,
) -> CacheSize:
    """For so many `sequences` of up to `longest` tokens, in `free` bytes of each device."""
    length, shape = cache_length(config, longest), execution.mesh.shape

    def needed(slots: int) -> int:
        return needed_bytes(Setup(config, execution, CacheSize(slots, length)))

    def shortfall(slots: int) -> str:
        return (
            f"needs {byte_size(needed(slots))} on each device for its KV cache, and the model leaves "
            f"{byte_size(max(free, 0))}."
        )

    if needed(1) > free:
        raise UserError(
            f"A text of {longest:,} tokens, prompt and answer together, {shortfall(1)} Shorten the prompt "
            "or the answer, or use more devices."
        )
    counts = _slot_counts(row_shards(shape), batch_size or most_slots(execution.target) * shape["batch"])
    counts = counts[: 1 + sum(count < sequences for count in counts)]
    fitting = max((count for count in counts if needed(count) <= free * _USUAL_SHARE), default=1)
    if batch_size and needed(counts[-1]) > free:
        raise UserError(f"--batch-size {batch_size} {shortfall(counts[-1])} Give --batch-size {fitting}.")
    return CacheSize(counts[-1] if batch_size else fitting, length)


def needed_bytes(setup: Setup) -> int:
    """On each device, beside the weights: its share of the cache, and an estimate of a pass's activations."""
    config, execution = setup.config, setup.execution
    logits = _LOGIT_COPIES * 4 * setup.size.slots * config.vocab
    tokens = setup.lanes * prefill_widths(execution.target, setup.size.length)[-1]
    activations = _ACTIVATION_COPIES * jax.numpy.dtype(execution.dtype).itemsize * tokens * config.hidden
    working = max(logits, activations) // execution.mesh.shape["batch"]
    return _bytes_on_each_device(jax.tree.leaves(cache_shapes(setup))) + working


def has_room_for_cpu_matrices(setup: Setup, params: Mapping[str, Any]) -> bool:
    """On one CPU device, whether that copy takes at most half of the memory that the cache leaves."""
    if setup.execution.target.platform != "cpu" or setup.mesh.size > 1:
        return False
    copied = _bytes_on_each_device(params[path] for path in copied_paths(weights(setup.config), params))
    return 2 * copied <= free_bytes(setup.mesh, params) - needed_bytes(setup)


@contextlib.contextmanager
def out_of_memory_explained(size: CacheSize) -> Iterator[None]:
    """The estimate may be too low, or something else may hold memory."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        fix = f"Give --batch-size {size.slots // 2}" if size.slots > 1 else "Shorten the prompt or the answer"
        raise UserError(
            f"The devices ran out of memory with {size.slots:,} sequence(s) of up to {size.length:,} tokens "
            f"at once. {fix}, or free what else they hold."
        ) from None


def _slot_counts(shards: int, most: int) -> list[int]:
    """A few ascending counts. From `shards` on they are its multiples, so that the cache splits evenly."""
    powers = [2**power for power in range(most.bit_length())]
    factors = [*powers, *(3 * power for power in powers if power >= 16)]
    last = most // shards * shards or most
    counts = {*(power for power in powers if power < shards), *(shards * factor for factor in factors), last}
    return sorted(count for count in counts if count <= last)


def _bytes_on_each_device(arrays: Iterable[Any]) -> int:
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * jax.dtypes.itemsize_bits(array.dtype) // 8
        for array in arrays
    )


def _device_bytes(mesh: Mesh) -> int:
    """CPU devices share the host's memory."""
    devices = mesh.local_devices
    return (devices[0].memory_stats() or {}).get("bytes_limit", host_memory() // len(devices))
