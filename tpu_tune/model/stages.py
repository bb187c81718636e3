"""Takes a pass's rows through blocks that lie on the stages of a pipeline.

Before and after, `stage` splits rows like any other axis, so every stage does an equal part of the embedding,
the head and the multi-token block. `batch` is taken with it, so that its devices sum their gradients once a
pass and not once a tick.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from tpu_tune.model.block import Params
from tpu_tune.model.pipeline import Pipeline
from tpu_tune.moe.routing import Balance
from tpu_tune.sharding.mesh import TOKEN_AXES, Axes, constrain, fitting_spec, on_each_device

AXIS = "stage"

RunBlock = Callable[[jax.Array, Params], tuple[jax.Array, Balance | None]]

_MICROBATCH_ROWS = ("batch", "expert", "fsdp")


def through_stages(
    pipeline: Pipeline,
    mesh: Mesh,
    make_block: Callable[[Params, jax.Array, jax.Array], RunBlock],
    recomputing: Callable[[Any], Any],
    weights: tuple[Params, Params, Params],
    *inputs: jax.Array,
) -> tuple[jax.Array, Balance | None]:
    """`inputs` are x (rows, tokens, hidden), positions and segments.

    `weights` are the trained stacks, the frozen ones, and those that a block takes whole. All of them, and
    the balance that comes back, are in `pipeline.order`.
    """
    rows = PartitionSpec(AXIS, "batch")
    mapped = jax.shard_map(
        functools.partial(_on_a_stage, pipeline, mesh, make_block, recomputing),
        mesh=mesh,
        in_specs=(PartitionSpec(AXIS), rows, rows, rows),
        out_specs=(rows, PartitionSpec(AXIS)),
        axis_names={AXIS, "batch"},
        check_vma=False,
    )
    outer, each = mesh.shape["batch"] * mesh.shape["expert"], pipeline.microbatches // pipeline.stages

    def as_microbatches(a: jax.Array) -> jax.Array:
        """No row leaves its device."""
        parts = a.reshape(outer, pipeline.stages, mesh.shape["fsdp"], each, -1, *a.shape[1:])
        a = jnp.moveaxis(parts, (1, 3), (0, 1)).reshape(pipeline.microbatches, -1, *a.shape[1:])
        return constrain(a, mesh, AXIS, *_microbatch_axes(a))

    y, balance = mapped(weights, *map(as_microbatches, inputs))
    parts = y.reshape(pipeline.stages, each, outer, mesh.shape["fsdp"], -1, *y.shape[2:])
    return jnp.moveaxis(parts, (0, 1), (1, 3)).reshape(inputs[0].shape), balance


def _on_a_stage(
    pipeline: Pipeline,
    mesh: Mesh,
    make_block: Callable[[Params, jax.Array, jax.Array], RunBlock],
    recomputing: Callable[[Any], Any],
    weights: tuple[Params, Params, Params],
    *inputs: jax.Array,
) -> tuple[jax.Array, Balance | None]:
    stages, repeats, stage = pipeline.stages, pipeline.repeats, jax.lax.axis_index(AXIS)
    trained, frozen, whole = weights
    sources = jax.lax.stop_gradient(trained)
    length = len(jax.tree.leaves(weights)[0]) // repeats
    states, positions, segments = (_between_stages(jax.lax.all_gather, mesh, a) for a in inputs)

    def split(x: jax.Array) -> jax.Array:
        return constrain(x, mesh, *[None] * (x.ndim - 3), _MICROBATCH_ROWS, TOKEN_AXES, None)

    def tick(carry: Any, time: jax.Array) -> Any:
        # Microbatches go in groups of one for each stage, so the first is back just when the last has left.
        arrived, states, sinks = carry
        turn = jnp.clip(time - stage, 0, pipeline.busy_ticks - 1)
        repeat, microbatch = turn // stages % repeats, turn // (stages * repeats) * stages + turn % stages
        own_segments = jnp.where(turn == time - stage, segments[microbatch], 0)  # An idle tick is padding.
        run_block = make_block(whole, positions[microbatch], own_segments)

        @recomputing  # Around the slicing too, or every tick would save a copy of its weights.
        def one_block(carry: Any, index: jax.Array) -> Any:
            sinks, sliced = _take(carry[1], sources, index)
            x, balance = run_block(carry[0], sliced | _sliced(frozen, index))
            return (x, sinks), balance

        states, new = _take(states, jax.lax.stop_gradient(states), microbatch)
        x = split(jnp.where((stage == 0) & (repeat == 0), new, arrived))
        (x, sinks), balance = jax.lax.scan(one_block, (x, sinks), repeat * length + jnp.arange(length))
        states = split(jax.lax.dynamic_update_index_in_dim(states, x, microbatch, 0))
        sent = split(jax.lax.ppermute(x, AXIS, [(s, (s + 1) % stages) for s in range(stages)]))
        return (sent, states, sinks), (balance, repeat)

    start = split(jnp.zeros_like(states[0])), split(states), trained
    with jax.named_scope("pipeline"):  # For whoever reads the HLO.
        (_, states, _), (balances, repeat) = jax.lax.scan(tick, start, jnp.arange(pipeline.ticks))
    y = _between_stages(jax.lax.psum_scatter, mesh, jnp.where(stage == stages - 1, states, 0))
    return y, balances and _summed(balances, repeats, repeat)


def _microbatch_axes(a: jax.Array) -> tuple[Axes, ...]:
    """For the dimensions after the first of (microbatches, rows, tokens), with or without hidden."""
    return (_MICROBATCH_ROWS, TOKEN_AXES, None) if a.ndim == 4 else (_MICROBATCH_ROWS, None)


def _between_stages(collective: Callable[..., jax.Array], mesh: Mesh, a: jax.Array) -> jax.Array:
    """On each device's own part. Left to itself, XLA would first gather the array over the other axes."""
    config = fitting_spec(mesh, a.shape, None, *_microbatch_axes(a))
    return on_each_device(lambda own: collective(own, AXIS, tiled=True), mesh, config, config)(a)


def _summed(balances: Balance, repeats: int, repeat: jax.Array) -> Balance:
    """From (ticks, blocks of a run, ...) to this stage's blocks. `repeat` names each tick's run."""
    sums = (jax.ops.segment_sum(part, repeat, repeats).reshape(-1, *part.shape[2:]) for part in balances)
    return Balance(*jax.lax.psum(tuple(sums), "batch"))


def _sliced(stacks: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda stack: jax.lax.dynamic_index_in_dim(stack, index, keepdims=False), stacks)


@jax.custom_vjp
def _take(sinks: Any, sources: Any, index: jax.Array) -> tuple[Any, Any]:
    """A slice of `sources`, whose gradient is added in place to that of `sinks`, which are handed on.

    Left to JAX, the gradient of every slice would be as large as its stack.
    """
    return sinks, _sliced(sources, index)


def _add_slices(index: jax.Array, gradients: tuple[Any, Any]) -> tuple[Any, None, None]:
    def add(total: jax.Array, part: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(total, _sliced(total, index) + part, index, 0)

    return jax.tree.map(add, *gradients), None, None


_take.defvjp(lambda sinks, sources, index: ((sinks, _sliced(sources, index)), index), _add_slices)
