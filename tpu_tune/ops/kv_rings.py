"""Attention over a KV cache, on one device's slots and heads.

A cache is (slots, entries, 2 · kv_heads, head_dim), with each head's key and then its value. A slot holds one
sequence, and in it each layer has a ring: position p lies at entry p % size. A windowed layer's ring is as
large as its window, so whatever is in a ring may be attended to, and in any order.

Rings are read a page at a time, and only as far as they are filled. Queries are (rows, heads, tokens,
head_dim), and come already scaled.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpu_tune.ops.activations import soft_cap
from tpu_tune.ops.tuning import PAGE

_MASKED = -1e30


class Ring(NamedTuple):
    first: jax.Array
    """Its first entry in each slot. A multiple of `PAGE`."""
    size: jax.Array


class Pasts(NamedTuple):
    """What the tokens of a row of prefill continue. Several sequences may continue the same past."""

    slots: jax.Array
    lengths: jax.Array
    """(rows, pasts) each: where a past lies, and its tokens. Unused ones have none."""
    of_tokens: jax.Array
    """(rows, tokens) each token's index into those, or -1."""


class Softmax(NamedTuple):
    """Attention over some of the keys, before the division. Each starts with (rows, heads, tokens)."""

    top: jax.Array
    """What was taken off the scores."""
    total: jax.Array
    """The sum of the weights."""
    summed: jax.Array
    """(..., value_dim) the sum of the weighted values."""

    @classmethod
    def start(cls, query: jax.Array, value_dim: int, sinks: jax.Array | None) -> "Softmax":
        """Over no keys yet."""
        zeros, summed = jnp.zeros(query.shape[:3]), jnp.zeros((*query.shape[:3], value_dim))
        if sinks is None:
            return cls(zeros + _MASKED, zeros + 1, summed)  # Any real score makes that 1 vanish.
        return cls(zeros + sinks[:, None], zeros + 1, summed)

    def joined(self, other: "Softmax") -> "Softmax":
        top = jnp.maximum(self.top, other.top)
        ours, theirs = jnp.exp(self.top - top), jnp.exp(other.top - top)
        summed = self.summed * ours[..., None] + other.summed * theirs[..., None]
        return Softmax(top, self.total * ours + other.total * theirs, summed)

    def result(self, dtype: jnp.dtype) -> jax.Array:
        return (self.summed / self.total[..., None]).astype(dtype)


class Scoring(NamedTuple):
    cap: float | None = None
    latent_dim: int | None = None
    """In latent attention an entry is one key, whose first so many features are also the value."""

    def value_dim(self, cache: jax.Array) -> int:
        return self.latent_dim or cache.shape[-1]


def write(
    cache: jax.Array, ring: Ring, slots: jax.Array, positions: jax.Array, key: jax.Array, value: jax.Array
) -> jax.Array:
    """`slots` and `positions` are (rows, tokens). A token with a negative slot is not written."""
    is_latent = cache.shape[2] == 1
    entries = (key[:, :, :, None] if is_latent else jnp.stack([key, value], axis=3)).swapaxes(1, 2)
    return cache.at[slots, ring.first + positions % ring.size].set(
        entries.reshape(*slots.shape, *cache.shape[2:]), mode="drop", wrap_negative_indices=False
    )


def attend_to_own_slots(
    query: jax.Array,
    cache: jax.Array,
    ring: Ring,
    slots: jax.Array,
    filled: jax.Array,
    sinks: jax.Array | None,
    scoring: Scoring,
    rows_at_once: int,
) -> jax.Array:
    """Decoding: each row's one token attends to the first `filled` (rows,) entries in its slot's ring.

    Each group of rows is read as far as its longest, so rows should come in order of length.
    """

    def one_group(group: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        query, slots, filled = group

        def one_page(page: jax.Array, softmax: Softmax) -> Softmax:
            allowed = page * PAGE + jnp.arange(PAGE) < filled[:, None, None]
            return softmax.joined(_over(query, _page(cache, ring, slots, page), allowed, scoring))

        start = Softmax.start(query, scoring.value_dim(cache), sinks)
        return jax.lax.fori_loop(0, _pages(filled.max()), one_page, start).result(query.dtype)

    size = math.gcd(len(query), rows_at_once)
    groups = tuple(x.reshape(-1, size, *x.shape[1:]) for x in (query, slots, filled))
    return jax.lax.map(one_group, groups).reshape(*query.shape[:3], -1)


def attend_to_pasts(
    query: jax.Array,
    cache: jax.Array,
    ring: Ring,
    positions: jax.Array,
    pasts: Pasts,
    softmax: Softmax,
    scoring: Scoring,
) -> tuple[Softmax, jax.Array]:
    """Prefill of one row: `softmax`, joined with each token's past.

    The cache goes through the loop and comes back, so that a later write needs no copy of it.
    """
    (slots,), (lengths,) = pasts.slots, pasts.lengths
    pages = _pages(jnp.minimum(lengths, ring.size))
    ends = jnp.cumsum(pages)

    def one_page(index: jax.Array, carried: tuple[Softmax, jax.Array]) -> tuple[Softmax, jax.Array]:
        softmax, cache = carried
        past = jnp.sum(ends <= index)
        page, last = index - ends[past] + pages[past], lengths[past] - 1
        entries = page * PAGE + jnp.arange(PAGE)
        key_positions = last - (last - entries) % ring.size
        is_filled = (entries < ring.size) & (key_positions >= 0)
        is_in_window = positions[..., None] - key_positions < ring.size
        allowed = (pasts.of_tokens == past)[..., None] & is_filled & is_in_window
        keys_and_values = _page(cache, ring, slots[past, None], page)
        return softmax.joined(_over(query, keys_and_values, allowed, scoring)), cache

    return jax.lax.fori_loop(0, ends[-1], one_page, (softmax, cache))


def _pages(entries: jax.Array) -> jax.Array:
    return (entries + PAGE - 1) // PAGE


def _page(cache: jax.Array, ring: Ring, slots: jax.Array, page: jax.Array) -> jax.Array:
    """(rows, PAGE, 2 · kv_heads, head_dim)"""
    by_page = cache.reshape(len(cache), -1, PAGE, *cache.shape[2:])
    return by_page.at[slots, ring.first // PAGE + page].get(mode="clip", wrap_negative_indices=False)


def _over(query: jax.Array, entries: jax.Array, allowed: jax.Array, scoring: Scoring) -> Softmax:
    """`allowed` is (rows, tokens, entries)."""
    if scoring.latent_dim:
        keys, values = entries, entries[..., : scoring.latent_dim]
    else:
        keys, values = entries[:, :, 0::2], entries[:, :, 1::2]
    rows, heads, tokens, size = query.shape
    grouped = query.reshape(rows, keys.shape[2], -1, size)
    scores = jnp.einsum("bktd,bskd->bkts", grouped, keys, preferred_element_type=jnp.float32)
    scores = soft_cap(scores, scoring.cap).reshape(rows, heads, tokens, -1)
    top = jnp.where(allowed[:, None], scores, _MASKED).max(axis=-1)
    weights = jnp.where(allowed[:, None], jnp.exp(scores - top[..., None]), 0)
    by_key = weights.astype(values.dtype).reshape(*grouped.shape[:3], -1)
    summed = jnp.einsum("bkts,bskd->bktd", by_key, values, preferred_element_type=jnp.float32)
    return Softmax(top, weights.sum(axis=-1), summed.reshape(rows, heads, tokens, -1))
