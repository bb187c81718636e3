"""The arrays that a checkpoint holds, their stored names and their checksums."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_tune.model.weight import Params
from tpu_tune.sharding import hosts

Shards = dict[str, np.ndarray]
"""The distinct parts of an array that this host has, by the text of their index."""

OptimizerState = Mapping[str, Params]
"""For each field of an optimizer's state, its arrays by the path of their weight."""


class TrainState(NamedTuple):
    """All that training changes. AdamW's moments `mu` and `nu` mirror `weights`."""

    step: jax.Array
    weights: Params
    mu: Params
    nu: Params
    expert_load: jax.Array | None = None
    """With experts: (layers, experts) the tokens that chose each in the last step that was not skipped, or
    zeros before it. It is in the model's order, wherever a pipeline or a migration puts the weights."""
    optimizer: OptimizerState | None = None
    """The state of any optimizer but AdamW. `mu` and `nu` are then empty."""


def by_name(state: TrainState) -> dict[str, Any]:
    """Each array under its name in a checkpoint."""
    arrays = {"step": state.step}
    for part in ("weights", "mu", "nu"):
        arrays |= {f"{part}.{path}": array for path, array in getattr(state, part).items()}
    if state.expert_load is not None:
        arrays["expert_load"] = state.expert_load
    for field, by_path in (state.optimizer or {}).items():
        arrays |= {f"optimizer.{field}.{path}": array for path, array in by_path.items()}
    return arrays


def on_host(shards: Shards, like: Any) -> jax.Array:
    """A sharded array in host memory, as the moving average of the weights is kept."""
    sharding = like.sharding.with_memory_kind("pinned_host")
    return jax.make_array_from_callback(like.shape, sharding, lambda index: shards[str(index)])


def bit_sum(array: Any) -> Any:
    """The checksum: the sum of a NumPy or JAX array's bit patterns, modulo 2**32.

    The sums of an array's parts add up to it, so it is the same on any mesh.
    """
    return array.view(f"uint{8 * array.dtype.itemsize}").sum(dtype=np.uint32)


_bit_sum_on_devices = jax.jit(bit_sum)


def device_checksums(arrays: Params) -> dict[str, int]:
    # Each is waited for, since CPU devices deadlock when dozens of programs with collectives are queued.
    return {name: int(_bit_sum_on_devices(array)) for name, array in arrays.items()}


def host_checksums(arrays: Params) -> dict[str, int]:
    """For arrays in host memory. All hosts must call this."""
    own = {}
    for name, array in arrays.items():
        distinct = (shard for shard in array.addressable_shards if shard.replica_id == 0)
        own[name] = sum(int(bit_sum(np.asarray(shard.data))) for shard in distinct)
    every = hosts.gather(own)
    return {name: sum(sums[name] for sums in every) % 2**32 for name in own}
