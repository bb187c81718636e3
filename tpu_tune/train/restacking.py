"""While a run lasts, each stack has its blocks in the pipeline's order. Checkpoints have the model's."""

from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tpu_tune.model.config import BLOCK
from tpu_tune.model.stages import AXIS
from tpu_tune.sharding.mesh import ring_take
from tpu_tune.train.step import Job

Arrays = TypeVar("Arrays")


def for_stages(job: Job, arrays: Arrays) -> Arrays:
    """This and its inverse take over the memory of `arrays`, one at a time."""
    return _restacked(arrays, job.block_order)


def for_storage(job: Job, arrays: Arrays) -> Arrays:
    return _restacked(arrays, np.argsort(job.block_order))


def _restacked(arrays: Any, sources: np.ndarray) -> Any:
    def one(keys: Any, array: jax.Array) -> jax.Array:
        if not getattr(keys[-1], "key", "").startswith(BLOCK):
            return array
        sharding = array.sharding
        on_devices = sharding.with_memory_kind("device")  # An average of the weights is in host memory.
        moved = _move(jax.device_put(array, on_devices), sources.astype(np.int32), on_devices)
        return jax.device_put(moved, sharding).block_until_ready()

    return arrays if (np.diff(sources) > 0).all() else jax.tree.map_with_path(one, arrays)


@jax.jit(static_argnums=2, donate_argnums=0)
def _move(stack: jax.Array, sources: jax.Array, sharding: NamedSharding) -> jax.Array:
    return jax.shard_map(
        lambda own, wanted: ring_take(own, wanted, AXIS),
        mesh=sharding.mesh,
        in_specs=(sharding.spec, PartitionSpec(AXIS)),
        out_specs=sharding.spec,
        check_vma=False,
    )(stack, sources)
