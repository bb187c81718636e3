"""The mean loss per target token."""

import collections

import jax
from jax.sharding import NamedSharding, PartitionSpec

from tpu_tune.data.batching.batches import Batch, Batches
from tpu_tune.model.block import Params
from tpu_tune.model.config import ModelConfig
from tpu_tune.model.forward import Execution
from tpu_tune.sharding import hosts
from tpu_tune.sharding.mesh import ROW_AXES
from tpu_tune.train.step import summed_loss

_summed_loss = jax.jit(summed_loss, static_argnums=(0, 1))


def mean_loss(
    model_config: ModelConfig, execution: Execution, params: Params, batches: Batches
) -> tuple[float, int]:
    """The loss over one epoch of `batches`, and its count of target tokens. Every token weighs the same."""
    sharding = NamedSharding(execution.mesh, PartitionSpec(ROW_AXES))
    running: collections.deque[jax.Array] = collections.deque()
    sums, tokens, own = [], 0, hosts.own_rows(sharding, batches.shape)
    for index in range(batches.per_epoch):
        batch = Batch(*(hosts.put(array, sharding) for array in batches.batch(index, own)))
        tokens += batches.counts(index)[1]
        running.append(_summed_loss(model_config, execution, params, batch))
        if len(running) > 1:  # One batch is queued behind the one that runs.
            sums.append(float(running.popleft()))
    return sum([*sums, *map(float, running)]) / tokens, tokens
