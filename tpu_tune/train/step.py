"""The one train step. Training, the tests and the benchmarks all compile it from a `Job`."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from tpu_tune.cost.tuning import compiler_options
from tpu_tune.data.batches import Batch
from tpu_tune.model import forward
from tpu_tune.model.block import Params
from tpu_tune.model.forward import Execution
from tpu_tune.model.spec import Spec
from tpu_tune.model.variables import trained_paths
from tpu_tune.ops.loss import cross_entropy
from tpu_tune.sharding.mesh import ROW_AXES
from tpu_tune.sharding.placement import Layout
from tpu_tune.train.optimizer import AdamW, TrainState


@dataclass(frozen=True)
class Job:
    """Everything that the step's program depends on. It holds no arrays."""

    spec: Spec
    how: Execution
    layout: Layout
    optimizer: AdamW
    seq_len: int
    batch_size: int
    microbatch_size: int

    @property
    def state(self) -> TrainState:
        """The state's shapes and shardings. Each moment is sharded like its weight."""
        weights: Any = self.trained
        moments: Any = {
            path: w.update(dtype=jnp.dtype(self.optimizer.moments)) for path, w in weights.items()
        }
        return TrainState(self._array((), jnp.int32), weights, moments, moments)

    @property
    def trained(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {path: self.layout.arrays[path] for path in trained_paths(self.spec)}

    @property
    def frozen(self) -> dict[str, jax.ShapeDtypeStruct]:
        trained = self.trained
        return {path: array for path, array in self.layout.arrays.items() if path not in trained}

    def initial_state(self, weights: Params) -> TrainState:
        def zeros(like: Any) -> Any:
            return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype, device=a.sharding), like)

        return TrainState(zeros(self.state.step), weights, zeros(self.state.mu), zeros(self.state.nu))

    def put(self, batch: Batch) -> Batch:
        """A host batch on the devices, as (passes, microbatch_size, seq_len)."""
        like = self._batch_array
        return jax.device_put(Batch(*(array.reshape(like.shape) for array in batch)), like.sharding)

    def lower(self) -> jax.stages.Lowered:
        """The step `(state, frozen, batch, learning_rate) -> (state, metrics)`. It donates the state."""
        rate = self._array((), jnp.float32)
        step = jax.jit(
            functools.partial(train_step, self),
            donate_argnums=0,
            compiler_options=compiler_options(self.how.mesh.devices.flat[0].device_kind),
            out_shardings=(jax.tree.map(lambda array: array.sharding, self.state), rate.sharding),
        )
        return step.lower(self.state, self.frozen, Batch(*[self._batch_array] * 4), rate)

    @property
    def _batch_array(self) -> Any:
        shape = (self.batch_size // self.microbatch_size, self.microbatch_size, self.seq_len)
        return self._array(shape, jnp.int32, None, ROW_AXES)

    def _array(self, shape: tuple[int, ...], dtype: Any, *axes: Any) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.how.mesh, PartitionSpec(*axes)))


def summed_loss(spec: Spec, how: Execution, params: Params, batch: Batch) -> jax.Array:
    hidden = forward.hidden_states(spec, how, params, batch.tokens, batch.positions, batch.segments)
    return cross_entropy(hidden, forward.output_table(spec, params, how.dtype), batch.targets, mesh=how.mesh)


def train_step(
    job: Job, state: TrainState, frozen: Params, batch: Batch, learning_rate: jax.Array
) -> tuple[TrainState, dict[str, jax.Array]]:
    # Every pass divides by the whole batch's count, so that uneven passes add up to one large batch.
    targets = jnp.maximum(jnp.sum(batch.targets >= 0), 1)

    @jax.value_and_grad
    def one_pass(weights: Params, microbatch: Batch) -> jax.Array:
        return summed_loss(job.spec, job.how, {**frozen, **weights}, microbatch) / targets

    def add_pass(total: Any, microbatch: Batch) -> tuple[Any, None]:
        return optax.tree.add(total, one_pass(state.weights, microbatch)), None

    if len(batch.tokens) == 1:  # No second copy of the gradients to add into.
        loss, gradients = one_pass(state.weights, Batch(*(array[0] for array in batch)))
    else:
        (loss, gradients), _ = jax.lax.scan(
            add_pass, (jnp.zeros(()), optax.tree.zeros_like(state.weights)), batch
        )
    metrics = {"loss": loss, "grad_norm": optax.tree.norm(gradients)}
    return job.optimizer.update(state, gradients, learning_rate), metrics
