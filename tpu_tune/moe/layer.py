"""The mixture-of-experts layer, as a pure function of its weights."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec

from tpu_tune.config.settings import Exchange
from tpu_tune.moe import exchange as exchanges
from tpu_tune.moe import ragged
from tpu_tune.moe.costs import choose_exchange, overflow_rounds
from tpu_tune.moe.experts import Experts
from tpu_tune.moe.peers import count_islands
from tpu_tune.moe.routing import Balance, route
from tpu_tune.ops.activations import ACTIVATIONS
from tpu_tune.ops.grouped import Grouping, Groups, grouped_matmul
from tpu_tune.ops.matmul import MatmulQuantization
from tpu_tune.sharding.mesh import on_each_device, open_axes
from tpu_tune.sharding.target import Target


class ExpertWeights(NamedTuple):
    """One projection of every expert: x·kernel + (x·a)·b, with the experts in front of each shape."""

    kernel: jax.Array
    a: jax.Array | None = None
    b: jax.Array | None = None


class MoeWeights(NamedTuple):
    router: jax.Array
    """(hidden, experts)"""
    gate: ExpertWeights
    up: ExpertWeights
    down: ExpertWeights
    bias: jax.Array | None = None
    slots: jax.Array | None = None
    """(experts,) where each expert lies in the banks, if they are not in their own order."""
    shared: tuple[jax.Array, jax.Array, jax.Array] | None = None
    """Gate, up and down kernels of a feed-forward that every token goes through."""
    layer: jax.Array | None = None
    """With this index, the banks' kernels are frozen stacks of all layers. See `grouped_matmul`."""


def mixture(
    experts: Experts,
    weights: MoeWeights,
    x: jax.Array,
    real: jax.Array | None = None,
    *,
    activation: str,
    mesh: Mesh | None,
    target: Target,
    exchange: Exchange | None = None,
    chunks: int = 1,
    quantization: MatmulQuantization | None = None,
) -> tuple[jax.Array, Balance]:
    """x is (..., hidden), and `real` (...) is False for padding, which goes to no expert and gives zeros.

    On a mesh, `expert` splits the experts, `model` their width, and every other axis the tokens.
    """
    shape, x = x.shape, x.reshape(-1, x.shape[-1])
    real = (
        jnp.ones(len(x), bool)
        if real is None
        else jnp.broadcast_to(real.astype(bool), shape[:-1]).reshape(-1)
    )
    chosen, shares, balance = route(experts, x, weights.router, weights.bias, real)
    if weights.slots is not None:
        chosen = jnp.where(
            chosen[:, None] == jnp.arange(experts.count)[:, None], weights.slots[:, None], 0
        ).sum(axis=1)
    banks = jax.tree.map(lambda w: w.astype(x.dtype), (weights.gate, weights.up, weights.down))
    y = _sharded(
        experts,
        activation,
        mesh,
        target,
        exchange,
        chunks,
        quantization,
        banks,
        weights.layer,
        x,
        jnp.where(real, chosen, -1),
        shares,
    )
    if weights.shared:
        gate, up, down = (kernel.astype(x.dtype) for kernel in weights.shared)
        y += jnp.where(real[:, None], (ACTIVATIONS[activation](x @ gate) * (x @ up)) @ down, 0)
    return y.reshape(shape), balance


def _sharded(
    experts: Experts,
    activation: str,
    mesh: Mesh | None,
    target: Target,
    exchange: Exchange | None,
    chunks: int,
    quantization: MatmulQuantization | None,
    banks: tuple[ExpertWeights, ...],
    layer: jax.Array | None,
    x: jax.Array,
    slots: jax.Array,
    shares: jax.Array,
) -> jax.Array:
    sizes = {axis: mesh.shape[axis] for axis in open_axes(mesh)} if mesh else {}
    devices = sizes.get("expert", 1)
    experts.check_axis(devices)
    expert = "expert" if "expert" in sizes else None
    model = "model" if "model" in sizes and banks[2].kernel.shape[-2] % sizes["model"] == 0 else None
    token_axes = tuple(axis for axis in sizes if axis != "model")
    islands = count_islands(mesh, target) if mesh and exchange == "two_level" else 1
    usual = choose_exchange(target.device_kind, target.slice_devices, experts.top_k, devices // islands)
    way = usual if exchange in (None, "two_level") else exchange

    # Where the load can overflow, a saved array would be kept for every round, at its worst-case size.
    name = checkpoint_name if overflow_rounds(experts.count, experts.top_k, devices) == 1 else lambda y, _: y

    def on_device(banks: Any, layer: Any, x: jax.Array, slots: jax.Array, shares: jax.Array) -> jax.Array:
        execution = Grouping(
            target, -(-slots.size // (chunks if devices > 1 else 1)), quantization=quantization
        )
        compute = _feed_forward(activation, execution, name, banks, layer)
        if devices == 1:
            y = exchanges.on_one_device(compute, experts.count, x, slots, shares, slots.size)
        else:
            path = exchanges.Route(way, islands, chunks, ragged.transport_for(target))
            tokens = exchanges.Chunk(x, slots, shares)
            y = exchanges.across_devices(
                compute, experts.count, tokens, path, mesh.axis_names if mesh else ()
            )
        return jax.lax.psum(y, model) if model else y

    def bank_spec(inputs: str | None, outputs: str | None) -> Any:
        stack = () if layer is None else (None,)
        specs: Any = (*stack, expert, inputs, outputs), (expert, inputs, None), (expert, None, outputs)
        return ExpertWeights(*(cast(Any, PartitionSpec(*axes)) for axes in specs))

    if mesh is None:
        return on_device(banks, layer, x, slots, shares)
    bank_specs = (bank_spec(None, model), bank_spec(None, model), bank_spec(model, None))
    tokens, choices = PartitionSpec(token_axes or None), PartitionSpec(None, token_axes or None)
    extra = (0, -len(x) % math.prod(sizes[axis] for axis in token_axes))
    slots, shares = jnp.pad(slots, ((0, 0), extra), constant_values=-1), jnp.pad(shares, ((0, 0), extra))
    specs = (bank_specs, PartitionSpec(), tokens, choices, choices)
    mapped = on_each_device(on_device, mesh, specs, tokens)
    return mapped(banks, layer, jnp.pad(x, (extra, (0, 0))), slots, shares)[: len(x)]


def _feed_forward(
    activation: str,
    execution: Grouping,
    name: Callable[[jax.Array, str], jax.Array],
    banks: tuple[ExpertWeights, ...],
    layer: jax.Array | None,
) -> exchanges.Compute:
    def times(x: jax.Array, sizes: jax.Array, kernels: list[Any], adapters: list[Any]) -> list[jax.Array]:
        groups, wide = Groups(sizes, layer), dataclasses.replace(execution, quantization=None)
        if not execution.quantization:
            return grouped_matmul(x, kernels + adapters, groups, wide)
        return [
            y
            for part, way in ((kernels, execution), (adapters, wide))
            if part
            for y in grouped_matmul(x, part, groups, way)
        ]

    def project(banks: tuple[ExpertWeights, ...], x: jax.Array, sizes: jax.Array) -> Iterator[jax.Array]:
        adapters = [bank.a for bank in banks if bank.a is not None]
        results = times(x, sizes, [bank.kernel for bank in banks], adapters)
        lows = iter(results[len(banks) :])
        for bank, y in zip(banks, results, strict=False):
            yield y if bank.b is None else y + times(name(next(lows), "lora"), sizes, [], [bank.b])[0]

    def widen(x: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        return [name(y, "ffw") for y in project(banks[:2], x, sizes)]

    def narrow(wide: list[jax.Array], shares: jax.Array, sizes: jax.Array) -> jax.Array:
        gate, up = wide
        # Weighted before the last matmul, so that the weights' gradient does not need that matmul's result.
        weighted = (ACTIVATIONS[activation](gate) * up * shares[:, None]).astype(up.dtype)
        return next(project(banks[2:], weighted, sizes))

    return exchanges.Compute(widen, narrow)
