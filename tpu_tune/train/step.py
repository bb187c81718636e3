"""The one train step. Training, the tests and the benchmarks all compile it from a `Job`."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from tpu_tune.checkpoints.runs.state import TrainState
from tpu_tune.data.batching.batches import Batch
from tpu_tune.model import forward, multi_token
from tpu_tune.model.block import Params
from tpu_tune.model.config import ROUTER_BIAS, SLOTS, ModelConfig
from tpu_tune.model.forward import Execution
from tpu_tune.model.variables import trained_paths
from tpu_tune.moe.routing import Balance, nudged_bias
from tpu_tune.ops.loss import cross_entropy
from tpu_tune.ops.tuning import compiler_options
from tpu_tune.sharding import hosts
from tpu_tune.sharding.compile_cache import compile_or_load
from tpu_tune.sharding.mesh import ROW_AXES
from tpu_tune.sharding.placement import Layout
from tpu_tune.train.compiling import Options, with_accepted_options
from tpu_tune.train.optimizer import AdamW


class CompiledStep(NamedTuple):
    run: Callable[..., Any]
    program: jax.stages.Compiled
    warning: str | None
    """Names the options that the compiler rejected, if any."""


@dataclass(frozen=True)
class Job:
    """Everything that the step's program depends on. It holds no arrays."""

    model_config: ModelConfig
    execution: Execution
    layout: Layout = dataclasses.field(compare=False)
    """The step sees it only in its arguments' shardings."""
    optimizer: AdamW
    seq_len: int
    batch_size: int
    microbatch_size: int

    @property
    def for_inference(self) -> Execution:
        """Evaluation is wide, as an export will be."""
        return dataclasses.replace(self.execution, quantization=None)

    @property
    def block_order(self) -> np.ndarray:
        """The block at each place of the stacks that the step takes."""
        return forward.block_order(self.model_config, self.execution)

    @property
    def state(self) -> TrainState:
        """The state's shapes and shardings. Each moment is sharded like its weight."""
        weights: Any = self.trained
        moments: Any = {
            path: w.update(dtype=jnp.dtype(self.optimizer.moments)) for path, w in weights.items()
        }
        load = self._per_expert if self.model_config.experts else None
        return TrainState(self._array((), jnp.int32), weights, moments, moments, load)

    @property
    def trained(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {path: self.layout.arrays[path] for path in trained_paths(self.model_config)}

    @property
    def frozen(self) -> dict[str, jax.ShapeDtypeStruct]:
        trained = self.trained
        return {path: array for path, array in self.layout.arrays.items() if path not in trained}

    @property
    def slots(self) -> dict[str, jax.ShapeDtypeStruct]:
        """What the step takes beside `frozen` when experts can move between devices."""
        if not self.model_config.experts or self.execution.mesh.shape["expert"] == 1:
            return {}
        return {SLOTS: self._per_expert}

    def initial_state(self, weights: Params) -> TrainState:
        others = self.state._replace(weights={})
        zeros: TrainState = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype, device=a.sharding), others)
        return zeros._replace(weights=weights)

    def put(self, batch: Batch) -> Batch:
        """A host batch on the devices, as (passes, microbatch_size, seq_len)."""
        like = self._batch_array
        return Batch(*(hosts.put(array.reshape(like.shape), like.sharding) for array in batch))

    @functools.cached_property
    def own_rows(self) -> list[int]:
        """The rows of a batch that `put` reads on this host."""
        return hosts.own_rows(self._batch_array.sharding, self._batch_array.shape)

    def lower(self) -> jax.stages.Lowered:
        """The step `(state, frozen, batch, learning_rate) -> (state, metrics)`. It donates the state.

        On a mesh without devices, this needs neither the target nor its compiler.
        """
        return self._lowered(self._options)

    def compile(self) -> CompiledStep:
        # JAX's check of a compiled call misreads the layout of int4 arrays. A jitted call reuses a program
        # that this process compiled, but not one that it loaded.
        needs_jit = self.model_config.quantize == "int4"

        def compile_with(options: Options) -> tuple[jax.stages.Compiled, Any]:
            lowered = self._lowered(options)
            program = (
                lowered.compile() if needs_jit else compile_or_load(lowered, self.execution.mesh, options)
            )
            return program, self._jitted(options)

        (program, jitted), warning = with_accepted_options(compile_with, self._options)

        def through_jit(state: TrainState, frozen: Params, batch: Batch, learning_rate: Any) -> Any:
            rate = hosts.put(np.asarray(learning_rate), self._arguments[3].sharding)
            return jitted(self, state, frozen, batch, rate)

        return CompiledStep(through_jit if needs_jit else program, program, warning)

    @property
    def _options(self) -> Options:
        return compiler_options(self.execution.target, self.execution.exchange_chunks)

    def _lowered(self, options: Options) -> jax.stages.Lowered:
        traced = self._jitted(options).trace(self, *self._arguments)
        is_absent = isinstance(self.execution.mesh, AbstractMesh)
        return traced.lower(lowering_platforms=(self.execution.target.platform,) if is_absent else None)

    @functools.cached_property
    def _arguments(self) -> tuple[Any, ...]:
        return (
            self.state,
            self.frozen | self.slots,
            Batch(*[self._batch_array] * 4),
            self._array((), jnp.float32),
        )

    def _jitted(self, options: Options) -> Any:
        """The job is a static argument, so JAX traces equal jobs once in a process."""
        shardings = jax.tree.map(lambda array: array.sharding, self._arguments)
        return jax.jit(
            train_step,
            static_argnums=0,
            donate_argnums=1,
            compiler_options=dict(options),
            in_shardings=shardings,
            out_shardings=(shardings[0], shardings[3]),
        )

    @property
    def _batch_array(self) -> Any:
        shape = (self.batch_size // self.microbatch_size, self.microbatch_size, self.seq_len)
        return self._array(shape, jnp.int32, None, ROW_AXES)

    @property
    def _per_expert(self) -> Any:
        assert self.model_config.experts
        return self._array((self.model_config.layers, self.model_config.experts.count), jnp.int32)

    def _array(self, shape: tuple[int, ...], dtype: Any, *axes: Any) -> Any:
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=NamedSharding(self.execution.mesh, PartitionSpec(*axes))
        )


def summed_loss(model_config: ModelConfig, execution: Execution, params: Params, batch: Batch) -> jax.Array:
    hidden, _ = forward.hidden_states(
        model_config, execution, params, batch.tokens, batch.positions, batch.segments
    )
    return _head_loss(model_config, execution, params, hidden, batch.targets)


def _head_loss(
    model_config: ModelConfig, execution: Execution, params: Params, hidden: jax.Array, targets: jax.Array
) -> jax.Array:
    table = forward.output_table(model_config, params, execution.dtype)
    return cross_entropy(
        hidden, table, targets, mesh=execution.mesh, target=execution.target, cap=model_config.logit_cap
    )


class _Sums(NamedTuple):
    """What a pass measures. Those of a step's passes add up."""

    losses: dict[str, jax.Array]
    balance: Balance | None


def train_step(
    job: Job, state: TrainState, frozen: Params, batch: Batch, learning_rate: jax.Array
) -> tuple[TrainState, dict[str, jax.Array]]:
    # Every pass divides by the whole batch's counts, so that uneven passes add up to one large batch.
    targets = jnp.maximum(jnp.sum(batch.targets >= 0), 1)
    tokens = jnp.maximum(jnp.count_nonzero(batch.segments), 1)

    experts = job.model_config.experts

    @functools.partial(jax.grad, has_aux=True)
    def one_pass(weights: Params, microbatch: Batch) -> tuple[jax.Array, _Sums]:
        model_config, execution, params = job.model_config, job.execution, {**frozen, **weights}
        inputs = microbatch.tokens, microbatch.positions, microbatch.segments
        hidden, balance = forward.hidden_states(model_config, execution, params, *inputs)
        total = _head_loss(model_config, execution, params, hidden, microbatch.targets) / targets
        losses = {"loss": total}
        if model_config.mtp_weight:
            own, every = (multi_token.targets_after_next(b.targets, b.segments) for b in (microbatch, batch))
            further = multi_token.hidden_states(model_config, execution, params, hidden, *inputs)
            losses["mtp_loss"] = _head_loss(model_config, execution, params, further, own) / jnp.maximum(
                jnp.sum(every >= 0), 1
            )
            total += model_config.mtp_weight * losses["mtp_loss"]
        if experts and balance:
            # This step's load is known only after its last pass, and a pass's own would depend on its rows.
            assert state.expert_load is not None
            total += balance.penalty(experts, state.expert_load[job.block_order], tokens)
        return total, _Sums(losses, balance)

    def add_pass(total: Params, microbatch: Batch) -> tuple[Params, _Sums]:
        gradients, sums = one_pass(state.weights, microbatch)
        return optax.tree.add(total, gradients), sums

    if len(batch.tokens) == 1:  # No second copy of the gradients to add into.
        gradients, sums = one_pass(state.weights, Batch(*(array[0] for array in batch)))
    else:
        gradients, each = jax.lax.scan(add_pass, optax.tree.zeros_like(state.weights), batch)
        sums = jax.tree.map(lambda values: values.sum(axis=0), each)
    metrics, balance = sums
    metrics["grad_norm"] = optax.tree.norm(gradients)
    new = job.optimizer.update(state, gradients, learning_rate)
    if experts and balance:
        metrics["balance_loss"] = balance.loss(experts, balance.load, tokens)
        metrics["router_z_loss"] = balance.z_loss(tokens)
        metrics["expert_load"] = balance.load[np.argsort(job.block_order)]
        new = new._replace(expert_load=metrics["expert_load"])
        if experts.bias_rate:  # It has no gradient, so the optimizer left it alone.
            bias = nudged_bias(experts, new.weights[ROUTER_BIAS], balance.load)
            new = new._replace(weights={**new.weights, ROUTER_BIAS: bias})
    is_finite = jnp.isfinite(metrics["loss"]) & jnp.isfinite(metrics["grad_norm"])
    return TrainState(new.step, *optax.tree.where(is_finite, new[1:], state[1:])), metrics
