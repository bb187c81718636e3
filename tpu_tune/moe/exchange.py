"""Brings tokens to their experts and the results back. All of this runs on one device, inside `shard_map`.

Shapes: x (tokens, hidden); `slots` and `weights` (top_k, tokens). A slot is an expert's place in the bank
over all devices, and padding has the slot -1. `rows` is the size of the buffer in front of the experts.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_tune.config.settings import Exchange
from tpu_tune.moe import dispatch, overlap, ragged
from tpu_tune.moe.costs import buffer_rows, overflow_rounds
from tpu_tune.moe.peers import AXIS, Peers

SCOPE = "expert_exchange"
"""Tells whoever prices the HLO which collectives are the experts'."""


class Compute(NamedTuple):
    """This device's experts, in two halves. Each also takes the number of rows of each expert."""

    widen: Callable[[jax.Array, jax.Array], Any]
    """From sorted rows."""
    narrow: Callable[[Any, jax.Array, jax.Array], jax.Array]
    """From that and the rows' weights, to weighted results."""


@dataclass(frozen=True)
class Route:
    way: Exchange
    """Inside an island."""
    islands: int
    """1 for a flat exchange, wherever its devices are."""
    chunks: int
    transport: ragged.Transport


class Chunk(NamedTuple):
    x: jax.Array
    slots: jax.Array
    weights: jax.Array


def on_one_device(
    compute: Compute, experts: int, x: jax.Array, slots: jax.Array, weights: jax.Array, rows: int
) -> jax.Array:
    order = dispatch.sort_by_expert(slots, experts, rows)
    wide = compute.widen(dispatch.spread(x, order), order.sizes)
    return dispatch.collect(compute.narrow(wide, dispatch.sorted_weights(weights, order), order.sizes), order)


@jax.named_scope(SCOPE)
def across_devices(
    compute: Compute, experts: int, tokens: Chunk, route: Route, all_axes: tuple[str, ...]
) -> jax.Array:
    """No token is ever dropped, and yet the buffers are sized for a usual load and not for the worst.

    If some device would get more than a buffer holds, all of them take their tokens in several rounds,
    each so small that it cannot overflow.
    """
    devices, (top_k, count) = jax.lax.axis_size(AXIS), tokens.slots.shape
    rounds = overflow_rounds(experts, top_k, devices)
    rows = buffer_rows(-(-count // route.chunks), experts, top_k, devices)

    def at_once(tokens: Chunk) -> jax.Array:
        cut = _cut(tokens, route.chunks)
        chunks = [Chunk(*(a[n] for a in cut)) for n in range(route.chunks)]
        return jnp.concatenate(_exchange(compute, experts, route, rows, chunks))[:count]

    def one_round(part: Chunk) -> jax.Array:
        return _exchange(compute, experts, route, buffer_rows(count, experts, top_k, devices), [part])[0]

    if rounds == 1:
        return at_once(tokens)
    # Computed again for the gradient: either branch would otherwise have to fill the other's saved arrays.
    again = functools.partial(jax.checkpoint, prevent_cse=False)

    def in_rounds(tokens: Chunk) -> jax.Array:
        with jax.named_scope("overflow"):  # For whoever prices the HLO.
            results = jax.lax.map(again(one_round), _cut(tokens, rounds))
        return results.reshape(-1, results.shape[2])[:count]

    fullest = jax.lax.pmax(_fullest_buffer(_cut(tokens, route.chunks).slots, experts, route), all_axes)
    return jax.lax.cond(fullest <= rows, again(at_once), in_rounds, tokens)


def _cut(tokens: Chunk, parts: int) -> Chunk:
    """With a new axis of `parts` in front of each array. Padding fills the last."""
    extra = (0, -len(tokens.x) % parts)
    slots, weights = (
        jnp.pad(a, ((0, 0), extra), constant_values=fill).reshape(len(a), parts, -1).swapaxes(0, 1)
        for a, fill in ((tokens.slots, -1), (tokens.weights, 0))
    )
    return Chunk(jnp.pad(tokens.x, (extra, (0, 0))).reshape(parts, -1, tokens.x.shape[1]), slots, weights)


def _fullest_buffer(slots: jax.Array, experts: int, route: Route) -> jax.Array:
    """The most rows of a chunk that a device's experts get, or that this device's rank passes on."""
    devices = jax.lax.axis_size(AXIS)
    sent = jax.vmap(lambda slots: dispatch.count(slots // (experts // devices), devices))(slots)
    fullest = jax.lax.psum(sent, AXIS).max()
    if route.islands == 1 or route.way == "gather":
        return fullest
    to_islands = sent.reshape(len(sent), route.islands, -1).sum(axis=2)
    between = Peers(route.islands, devices // route.islands)
    return jnp.maximum(fullest, between.gather(to_islands[None]).sum(axis=0).max())


def _exchange(
    compute: Compute, experts: int, route: Route, rows: int, chunks: list[Chunk]
) -> list[jax.Array]:
    """No chunk waits for another, so the compiler can let one travel while another is computed."""
    inside = Peers(jax.lax.axis_size(AXIS) // route.islands)
    between = Peers(route.islands, inside.count)
    usual_rows = chunks[0].slots.size
    if route.islands > 1:
        experts //= route.islands
        chunks = [_gathered(chunk, between, experts) for chunk in chunks]
    if inside.count == 1:
        sums = [on_one_device(compute, experts, *chunk, rows) for chunk in chunks]
    elif route.way == "gather":
        sums = [_gather_and_scatter(compute, experts, chunk, rows, inside) for chunk in chunks]
    else:
        with jax.named_scope(f"sending_{usual_rows}_rows"):  # How much of the buffers an even load fills.
            sums = _all_to_all(compute, experts, chunks, rows, inside, route.transport)
    return [_sent_home(part, between) for part in sums] if route.islands > 1 else sums


def _gathered(chunk: Chunk, peers: Peers, experts: int) -> Chunk:
    """The tokens of all peers. Each peer stands for `experts`, and the slots count from this one's first."""
    slots, weights = (peers.gather(a, axis=1) for a in chunk[1:])
    return Chunk(peers.gather(chunk.x), slots - experts * peers.me, weights)


def _sent_home(sums: jax.Array, between: Peers) -> jax.Array:
    """Each island's sum crosses in the activations' type, and they are added up in float32."""
    parts = jax.lax.all_to_all(
        sums.reshape(between.count, -1, sums.shape[1]), split_axis=0, concat_axis=0, **between.among
    )
    return parts.sum(axis=0, dtype=jnp.float32).astype(sums.dtype)


def _gather_and_scatter(compute: Compute, experts: int, chunk: Chunk, rows: int, peers: Peers) -> jax.Array:
    """Every device sees every token once, and picks out those for its own experts."""
    mine = experts // peers.count
    sums = on_one_device(compute, mine, *_gathered(chunk, peers, mine), rows)
    return jax.lax.psum_scatter(sums.astype(jnp.float32), tiled=True, **peers.among).astype(sums.dtype)


def _all_to_all(
    compute: Compute, experts: int, chunks: list[Chunk], rows: int, peers: Peers, transport: ragged.Transport
) -> list[jax.Array]:
    """A token travels once for each expert that it chose, and to that expert's device alone.

    The sizes and the weights of all chunks travel together: between the chunks they would block the chip.
    """
    own_rows = min(rows, chunks[0].slots.size)
    orders = [dispatch.sort_by_expert(chunk.slots, experts, own_rows) for chunk in chunks]
    sizes = peers.gather(jnp.stack([order.sizes for order in orders])[:, None], axis=1)
    ways = jax.vmap(ragged.transfers, (0, None))(sizes, peers.me)
    here = sizes.sum(axis=1).reshape(len(chunks), peers.count, -1)[:, peers.me]
    weights = jnp.stack([dispatch.sorted_weights(c.weights, o) for c, o in zip(chunks, orders, strict=True)])
    # The native operation would pad each single number to a whole tile.
    weights = jax.vmap(lambda *a: ragged.send(*a, rows, own_rows, peers, "gather"))(weights, *ways)
    out, back = ([ragged.Transfer(*parts) for parts in zip(*way, strict=True)] for way in ways)
    parts = [ragged.fold(dispatch.spread(c.x, o)) for c, o in zip(chunks, orders, strict=True)]
    if len(parts) > 1:
        parts[0], weights = jax.lax.optimization_barrier((parts[0], weights))
    parts = overlap.send_then_work(
        lambda n, x: ragged.send(x, out[n], back[n], rows, own_rows, peers, transport),
        lambda n, x: compute.widen(ragged.unfold(x), here[n]),
        parts,
    )
    parts = overlap.work_then_send(
        lambda n, wide: ragged.fold(compute.narrow(wide, weights[n], here[n])),
        lambda n, y: ragged.send(y, back[n], out[n], own_rows, rows, peers, transport),
        parts,
    )
    return [dispatch.collect(ragged.unfold(y), order) for y, order in zip(parts, orders, strict=True)]
