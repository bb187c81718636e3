"""Attention over a KV cache, on one device's slots and heads.

A cache is (slots, entries, 2 · kv_heads, head_dim), with each head's key and then its value. A slot holds one
sequence, and in it each layer has a ring: position p lies at entry p % size. A windowed layer's ring is as
large as its window, so whatever is in a ring may be attended to, and in any order.

Rings are read a page at a time, and only as far as they are filled. A CPU would take longer to transpose a
page than to use it, so there a page holds each head's keys together, and then each head's values.

Queries are (rows, heads, tokens, head_dim), and come already scaled.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpu_tune.ops.activations import soft_cap
from tpu_tune.ops.tuning import PAGE

_MASKED = -1e30
_ROWS, _CPU_ROWS = 64, 16
"""Whose pages are read together."""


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
    is_cpu: bool
    cap: float | None = None
    latent_dim: int | None = None
    """In latent attention an entry is one key, whose first so many features are also the value."""

    def value_dim(self, cache: jax.Array) -> int:
        return self.latent_dim or cache.shape[-1]


def write(
    cache: jax.Array,
    ring: Ring,
    slots: jax.Array,
    positions: jax.Array,
    key: jax.Array,
    value: jax.Array,
    scoring: Scoring,
) -> jax.Array:
    """`slots` and `positions` are (rows, tokens). A token with a negative slot is not written."""
    _, entries, parts, size = cache.shape
    entry = ring.first + positions % ring.size
    pair = [key] if scoring.latent_dim else [key, value]
    if not scoring.is_cpu:
        new = jnp.stack(pair, axis=3).swapaxes(1, 2).reshape(*slots.shape, parts, size)
        return cache.at[slots, entry].set(new, mode="drop", wrap_negative_indices=False)
    page, offset = jnp.divmod(entry[:, None], PAGE)
    places = slots[:, None], (page * parts + jnp.arange(parts)[:, None]) * PAGE + offset
    by_part, new = cache.reshape(-1, entries * parts, size), jnp.concatenate(pair, axis=1)
    return by_part.at[places].set(new, mode="drop", wrap_negative_indices=False).reshape(cache.shape)


def attend_to_own_slots(
    query: jax.Array,
    cache: jax.Array,
    ring: Ring,
    slots: jax.Array,
    filled: jax.Array,
    sinks: jax.Array | None,
    scoring: Scoring,
) -> jax.Array:
    """Decoding: each row's one token attends to the first `filled` (rows,) entries in its slot's ring.

    Each group of rows is read as far as its longest, so rows should come in order of length.
    """

    def one_group(group: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        query, slots, filled = group

        def one_page(page: jax.Array, softmax: Softmax) -> Softmax:
            allowed = page * PAGE + jnp.arange(PAGE) < filled[:, None, None]
            return softmax.joined(_over(query, _page(cache, ring, slots, page, scoring), allowed, scoring))

        start = Softmax.start(query, scoring.value_dim(cache), sinks)
        return jax.lax.fori_loop(0, _pages(filled.max()), one_page, start).result(query.dtype)

    size = math.gcd(len(query), _CPU_ROWS if scoring.is_cpu else _ROWS)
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
    """Prefill of one row: `softmax` joined with each token's past, and the count of pages that were read."""
    (slots,), (lengths,) = pasts.slots, pasts.lengths
    pages = _pages(jnp.minimum(lengths, ring.size))
    ends = jnp.cumsum(pages)

    def one_page(carried: tuple[Softmax, jax.Array]) -> tuple[Softmax, jax.Array]:
        softmax, index = carried
        past = jnp.sum(ends <= index)
        page, last = index - ends[past] + pages[past], lengths[past] - 1
        entries = page * PAGE + jnp.arange(PAGE)
        key_positions = last - (last - entries) % ring.size
        is_filled = (entries < ring.size) & (key_positions >= 0)
        is_in_window = positions[..., None] - key_positions < ring.size
        allowed = (pasts.of_tokens == past)[..., None] & is_filled & is_in_window
        keys_and_values = _page(cache, ring, slots[past, None], page, scoring)
        return softmax.joined(_over(query, keys_and_values, allowed, scoring)), index + 1

    return jax.lax.while_loop(lambda carried: carried[1] < ends[-1], one_page, (softmax, jnp.int32(0)))


def _pages(entries: jax.Array) -> jax.Array:
    return (entries + PAGE - 1) // PAGE


def _page(
    cache: jax.Array, ring: Ring, slots: jax.Array, page: jax.Array, scoring: Scoring
) -> tuple[jax.Array, jax.Array]:
    """Keys and values, each (rows, kv_heads, PAGE, head_dim)."""
    _, _, parts, size = cache.shape
    page, halves = ring.first // PAGE + page, 1 if scoring.latent_dim else 2
    slots = jnp.maximum(slots, 0)
    if scoring.is_cpu:
        by_half = cache.reshape(len(cache), -1, parts // halves, PAGE, size)
        pair = [by_half[slots, page * halves + half] for half in range(halves)]
    else:
        read = cache.reshape(len(cache), -1, PAGE, parts, size)[slots, page].swapaxes(1, 2)
        pair = [read[:, half::halves] for half in range(halves)]
    return pair[0], pair[-1][..., : scoring.value_dim(cache)]


def _over(
    query: jax.Array, page: tuple[jax.Array, jax.Array], allowed: jax.Array, scoring: Scoring
) -> Softmax:
    """`allowed` is (rows, tokens, PAGE)."""
    keys, values = page
    rows, heads, tokens, size = query.shape
    grouped = query.reshape(rows, keys.shape[1], -1, size)
    scores = jnp.einsum("bktd,bksd->bkts", grouped, keys, preferred_element_type=jnp.float32)
    scores = soft_cap(scores, scoring.cap).reshape(rows, heads, tokens, -1)
    top = jnp.where(allowed[:, None], scores, _MASKED).max(axis=-1)
    weights = jnp.where(allowed[:, None], jnp.exp(scores - top[..., None]), 0)
    by_key = weights.astype(values.dtype).reshape(*grouped.shape[:3], -1)
    summed = jnp.einsum("bkts,bksd->bktd", by_key, values, preferred_element_type=jnp.float32)
    return Softmax(top, weights.sum(axis=-1), summed.reshape(rows, heads, tokens, -1))
