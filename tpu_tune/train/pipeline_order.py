"""Reorders stacked layers: training has them in the pipeline's order, and checkpoints in the model's."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tpu_tune.model.stages import AXIS
from tpu_tune.sharding.mesh import ring_take
from tpu_tune.train.step import Job

Arrays = TypeVar("Arrays")


def to_pipeline_order(job: Job, arrays: Arrays) -> Arrays:
    """This and its inverse donate `arrays`, one at a time."""
    return _reordered(job, arrays, job.execution.stack_order)


def to_model_order(job: Job, arrays: Arrays) -> Arrays:
    return _reordered(job, arrays, lambda rows: np.argsort(job.execution.stack_order(rows)))


def _reordered(job: Job, arrays: Any, order: Callable[[int], np.ndarray]) -> Any:
    """`order` gives, for a stack of so many rows, the old row for each new one."""
    stacks = {placement.variable.path for placement in job.layout.placements if placement.variable.stacked}

    def reordered(keys: Any, array: jax.Array) -> jax.Array:
        if getattr(keys[-1], "key", None) not in stacks:
            return array
        sharding = array.sharding
        on_devices = sharding.with_memory_kind("device")  # An average of the weights is in host memory.
        moved = _move(jax.device_put(array, on_devices), order(len(array)).astype(np.int32), on_devices)
        return jax.device_put(moved, sharding).block_until_ready()

    is_interleaved = job.execution.pipeline and job.execution.pipeline.repeats > 1
    return jax.tree.map_with_path(reordered, arrays) if is_interleaved else arrays


@jax.jit(static_argnums=2, donate_argnums=0)
def _move(stack: jax.Array, sources: jax.Array, sharding: NamedSharding) -> jax.Array:
    return jax.shard_map(
        lambda own, wanted: ring_take(own, wanted, AXIS),
        mesh=sharding.mesh,
        in_specs=(sharding.spec, PartitionSpec(AXIS)),
        out_specs=sharding.spec,
        check_vma=False,
    )(stack, sources)
