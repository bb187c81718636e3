"""Attention in generation, on a mesh: prefill through the training kernel, and decoding from the KV cache."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from tpu_tune.model.layers.cache import CacheStep, LayerCache
from tpu_tune.model.layers.scope import VARIANT, LayerScope
from tpu_tune.ops import attention, kv_rings, paged_attention
from tpu_tune.ops.kv_rings import Ring, Scoring, Softmax
from tpu_tune.ops.sequence_layout import SequenceLayout
from tpu_tune.ops.tuning import PAGE
from tpu_tune.sharding.mesh import constrain, on_each_device
from tpu_tune.sharding.target import Target

KEYS_AND_VALUES = "keys_and_values"


class _ByHead(NamedTuple):
    query: Any
    key: Any
    value: Any
    sinks: Any


def ring_size(window: int | None, length: int) -> int:
    return min(window or length, length)


def ring_entries(window: int | None, length: int) -> int:
    """In whole pages."""
    return math.ceil(ring_size(window, length) / PAGE) * PAGE


def attend(
    layer: LayerScope,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    windows: Sequence[int | None],
    cap: float | None = None,
    sinks: jax.Array | None = None,
    latent_dim: int | None = None,
) -> tuple[jax.Array, LayerCache]:
    """For the new tokens' (rows, heads, tokens, head_dim): what they attend to, and the cache with them."""
    cache, target = layer.cache, layer.execution.target
    assert cache
    scoring = Scoring(target.platform == "cpu", cap, latent_dim)
    variant = layer.params.get(VARIANT, jnp.int32(0))
    ring = Ring(cache.first, jnp.array([ring_size(window, cache.length) for window in windows])[variant])
    lanes, _, heads = spec = cache.specs[KEYS_AND_VALUES]
    by_head, by_row, whole = PartitionSpec(lanes, heads), PartitionSpec(lanes), PartitionSpec()
    new, new_specs = (
        _ByHead(query, key, value, sinks),
        _ByHead(by_head, by_head, by_head, PartitionSpec(heads)),
    )
    arrays = [cache.arrays[KEYS_AND_VALUES], new, ring, cache.step, layer.layout]
    specs = [spec, new_specs, whole, by_row, by_row]
    if cache.step.pasts is None:
        run = functools.partial(_decode, scoring, target, cache.length)
    else:
        run = functools.partial(_prefill, scoring, target, windows)
        arrays += [variant, cache.is_last_reader]
        specs += [whole, whole]
    attended, array = on_each_device(run, cache.mesh, tuple(specs), (by_head, spec))(*arrays)
    return constrain(attended, cache.mesh, "batch", heads, None, None), cache.replaced(KEYS_AND_VALUES, array)


def _decode(
    scoring: Scoring,
    target: Target,
    length: int,
    cache: jax.Array,
    new: _ByHead,
    ring: Ring,
    step: CacheStep,
    layout: SequenceLayout,
) -> tuple[jax.Array, jax.Array]:
    cache = kv_rings.write(cache, ring, step.slots, layout.positions, new.key, new.value, scoring)
    slots = step.slots[:, 0]
    reading = new.query, cache, ring, slots, jnp.where(slots < 0, 0, jnp.minimum(step.ends[:, 0], ring.size))
    if new.sinks is None and paged_attention.applies_to(cache, target):
        return paged_attention.attend_to_own_slots(*reading, scoring.cap, length, target), cache
    return kv_rings.attend_to_own_slots(*reading, new.sinks, scoring), cache


def _prefill(
    scoring: Scoring,
    target: Target,
    windows: Sequence[int | None],
    cache: jax.Array,
    new: _ByHead,
    ring: Ring,
    step: CacheStep,
    layout: SequenceLayout,
    variant: jax.Array,
    is_last_reader: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The row's tokens attend to each other as in training, and then to what they continue."""
    assert step.pasts
    attended, logsumexp = attention.with_logsumexp(
        new.query, new.key, new.value, variant, layout=layout, target=target, windows=windows, cap=scoring.cap
    )
    softmax = Softmax.start(new.query, scoring.value_dim(cache), new.sinks)
    softmax = softmax.joined(Softmax(logsumexp, jnp.ones_like(logsumexp), attended))
    positions = layout.positions
    softmax, pages = kv_rings.attend_to_pasts(new.query, cache, ring, positions, step.pasts, softmax, scoring)
    # A write may replace a past in the ring, so it waits for the last layer that reads that. It is also
    # made to depend on this layer's reading, or XLA would copy the whole cache to let both run at once.
    is_kept = is_last_reader & (pages >= 0) & (positions >= step.ends - ring.size)
    cache = kv_rings.write(
        cache, ring, jnp.where(is_kept, step.slots, -1), positions, new.key, new.value, scoring
    )
    return softmax.result(new.query.dtype), cache
