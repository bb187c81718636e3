"""What the devices run. Weights, lengths and settings are arguments, so a few programs serve all prompts.

Every result but the cache is replicated. All hosts therefore see the same, and schedule alike.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_tune.generation.cache import Cache, Setup, as_stored
from tpu_tune.generation.sampler import Sampler, logprobs_of, sample
from tpu_tune.model import forward
from tpu_tune.model.layers.cache import CacheStep
from tpu_tune.model.weight import Params
from tpu_tune.model.weight_table import head_path, weights
from tpu_tune.ops.sequence_layout import SequenceLayout
from tpu_tune.sharding.mesh import ROW_AXES, TOKEN_AXES, constrain

MOST_STEPS = 64
"""That `decode` takes before the host sees its tokens."""


class PrefillBatch(NamedTuple):
    """A packed row for each lane."""

    tokens: Any
    layout: SequenceLayout
    step: CacheStep
    last_tokens: Any
    """(slots,) where each slot's last token lies in the rows, end to end, or -1 if they have none of it."""


class DecodingRows(NamedTuple):
    """Equally many for each lane. Each array starts with (rows,)."""

    slots: Any
    """Within the lane."""
    positions: Any
    """Of the next token."""
    left: Any
    """The tokens that it may still take. 0 for an idle row."""
    indices: Any
    """(rows, 3): of the prompt, of the sample, and of the next token in the answer."""
    history: Any = None
    """(rows, length) the tokens so far and then -1, if there is a repetition penalty."""


class Until(NamedTuple):
    """When `decode` returns to the host."""

    steps: Any
    running: Any
    """Once no lane has more rows running than this, so that a smaller program can take over."""
    ended: Any
    """Once so many rows have ended."""


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(setup: Setup, params: Params, cache: Cache, batch: PrefillBatch) -> tuple[Cache, jax.Array]:
    """The cache with the batch in it, and what the head takes for each token, as (lanes · tokens, hidden)."""
    hidden, arrays = _extend(setup, params, cache, batch.tokens, batch.layout, batch.step)
    hidden = constrain(hidden.reshape(-1, hidden.shape[-1]), setup.mesh, None, None)
    last = jnp.where(batch.last_tokens[:, None] < 0, cache.hidden, hidden[batch.last_tokens])
    return as_stored(setup, Cache(arrays, last)), hidden


@functools.partial(jax.jit, static_argnums=0)
def score(
    setup: Setup, params: Params, hidden: jax.Array, places: jax.Array, targets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The log-probability of each of `targets` after `hidden[places]`, and whether it is the likeliest."""
    logits = _logits(setup, params, hidden[places])
    results = logprobs_of(logits, targets), jnp.argmax(logits, axis=-1) == targets
    return jax.tree.map(lambda result: constrain(result, setup.mesh, None), results)


class _Decoding(NamedTuple):
    step: jax.Array
    left: jax.Array
    cache: Cache
    """With a `hidden` for each row."""
    seen: jax.Array | None
    tokens: jax.Array
    logprobs: jax.Array


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def decode(
    setup: Setup,
    params: Params,
    cache: Cache,
    rows: DecodingRows,
    sampler: Sampler,
    stop_ids: jax.Array,
    until: Until,
) -> tuple[Cache, jax.Array, jax.Array]:
    """The cache, and the new tokens and their log-probabilities as (MOST_STEPS, rows), with -1 for none."""
    count, row_numbers = len(rows.slots), jnp.arange(len(rows.slots))
    slots = row_numbers // (count // setup.lanes) * setup.lane_slots + rows.slots

    def goes_on(state: _Decoding) -> jax.Array:
        running = (state.left > 0).reshape(setup.lanes, -1).sum(axis=1)
        ended = (rows.left > 0).sum() - running.sum()
        return (state.step < until.steps) & (running.max() > until.running) & (ended < until.ended)

    def one_token(state: _Decoding) -> _Decoding:
        logits = _logits(setup, params, state.cache.hidden)
        tokens = sample(sampler, logits, rows.indices.at[:, 2].add(state.step), state.seen)
        tokens, logprobs = (constrain(x, setup.mesh, None) for x in (tokens, logprobs_of(logits, tokens)))
        left = jnp.where(jnp.isin(tokens, stop_ids), 0, jnp.maximum(state.left - 1, 0))

        is_running = left[:, None] > 0
        positions = jnp.where(is_running, rows.positions[:, None] + state.step, 0)
        layout = SequenceLayout(positions, is_running.astype(jnp.int32), positions + 1)
        step = CacheStep(jnp.where(is_running, rows.slots[:, None], -1), positions + 1)
        hidden, arrays = _extend(setup, params, state.cache, tokens[:, None], layout, step)
        return _Decoding(
            state.step + 1,
            left,
            Cache(arrays, hidden[:, 0]),
            None if state.seen is None else state.seen.at[row_numbers, tokens].set(True),
            state.tokens.at[state.step].set(jnp.where(state.left > 0, tokens, -1)),
            state.logprobs.at[state.step].set(logprobs),
        )

    seen = None
    if rows.history is not None:
        nothing = jnp.zeros((count, setup.config.vocab), bool)
        seen = nothing.at[row_numbers[:, None], rows.history].set(
            True, mode="drop", wrap_negative_indices=False
        )
    by_row, shape = cache._replace(hidden=cache.hidden[slots]), (MOST_STEPS, count)
    start = _Decoding(jnp.int32(0), rows.left, by_row, seen, jnp.full(shape, -1, jnp.int32), jnp.zeros(shape))
    end = jax.lax.while_loop(goes_on, one_token, start)
    kept = jnp.where(rows.left > 0, slots, setup.size.slots)
    hidden = cache.hidden.at[kept].set(end.cache.hidden, mode="drop")
    tokens, logprobs = (constrain(x, setup.mesh, None, None) for x in (end.tokens, end.logprobs))
    return as_stored(setup, Cache(end.cache.arrays, hidden)), tokens, logprobs


def _extend(
    setup: Setup, params: Params, cache: Cache, tokens: jax.Array, layout: SequenceLayout, step: CacheStep
) -> tuple[jax.Array, tuple[dict[str, jax.Array], ...]]:
    caches = forward.Caches(cache.arrays, *setup.size)
    return forward.extend(setup.config, setup.execution, params, tokens, layout, caches, step)


def _logits(setup: Setup, params: Params, hidden: jax.Array) -> jax.Array:
    """(rows, vocab). They are computed where the head's parts lie, and then each device takes whole rows."""
    config, mesh = setup.config, setup.mesh
    stored = setup.execution.stored_axes(weights(config)[head_path(config)])
    hidden = constrain(constrain(hidden, mesh, "batch", None), mesh, "batch", stored.get("hidden"))
    logits = constrain(forward.logits(config, params, hidden), mesh, "batch", stored.get("vocab"))
    return constrain(constrain(logits, mesh, "batch", None), mesh, (*ROW_AXES, *TOKEN_AXES), None)
