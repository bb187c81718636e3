"""The linear recurrence that the gated delta rule and Mamba-2 share, in chunks that are made of matmuls.

Each head has a float32 state S (key_dim, value_dim). A token decays it, writes to it and reads from it:

    S = exp(log_decay) · S + key ⊗ written,      output = query · S

Inside a chunk that is attention with decayed scores, so only the chunks' states are ever formed. The
backward pass keeps one state for each span of chunks, and computes the rest of the span again.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from tpu_tune.ops.attention import SAVED
from tpu_tune.ops.tuning import RecurrenceBlocks


class RecurrentTokens(NamedTuple):
    """Heads come in groups that share queries and keys. A token changes nothing if all of it is zero."""

    queries: jax.Array
    keys: jax.Array
    """(rows, tokens, groups, key_dim) each."""
    values: jax.Array
    """(rows, tokens, heads, value_dim)"""
    log_decays: jax.Array
    strengths: jax.Array
    """(rows, tokens, heads) each, in float32. The strength scales what is written."""
    starts: jax.Array
    """(rows, tokens): whether an example starts here, and so with a state of zeros."""


class Chunks(NamedTuple):
    """Each starts with (chunks, rows, groups), and then has the group's heads unless they share it."""

    queries: jax.Array
    keys: jax.Array
    """(..., tokens, key_dim) each, for the group."""
    values: jax.Array
    """(..., tokens, value_dim)"""
    strengths: jax.Array
    """(..., tokens, 1)"""
    between: jax.Array
    """(..., tokens, tokens): what is left at a token of an earlier one's writing. 0 across examples."""
    from_state: jax.Array
    """(..., tokens, 1): what is left at a token of the state before the chunk."""


class Rule(Protocol):
    """What a kind of recurrence writes."""

    def prepare(self, chunks: Chunks) -> Any:
        """What does not depend on the state, for all chunks of a span at once."""

    def written(self, chunk: Chunks, prepared: Any, read: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """(..., tokens, value_dim) for one chunk. `read(keys)` is what the earlier chunks hold for those."""


def product(equation: str, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
    """Of operands in `dtype`, summed in float32."""
    return jnp.einsum(equation, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def token_by_token(
    write: Callable[[jax.Array, jax.Array, jax.Array], jax.Array], tokens: RecurrentTokens, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The plain reference for `in_chunks`. `write` takes a value, its strength, and what its key reads."""
    copies = tokens.values.shape[2] // tokens.keys.shape[2]

    def step(state: jax.Array, token: RecurrentTokens) -> tuple[jax.Array, jax.Array]:
        query, key = (jnp.repeat(x.astype(jnp.float32), copies, axis=1)[..., None] for x in token[:2])
        state *= jnp.where(token.starts[:, None], 0, jnp.exp(token.log_decays))[..., None, None]
        written = write(token.values, token.strengths[..., None], (key * state).sum(axis=2))
        state += key * written[:, :, None]
        return state, (query * state).sum(axis=2)

    state, outputs = jax.lax.scan(step, state, jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), tokens))
    return outputs.swapaxes(0, 1).astype(tokens.values.dtype), state


def in_chunks(
    rule: Rule, tokens: RecurrentTokens, state: jax.Array, blocks: RecurrenceBlocks
) -> tuple[jax.Array, jax.Array]:
    """The outputs, shaped as the values, and the last state (rows, heads, key_dim, value_dim)."""
    rows, length, heads, _ = tokens.values.shape
    chunk, per_span, spans = blocks.cut(length)

    def by_span(x: jax.Array) -> jax.Array:
        """(spans, chunks, rows, tokens, ...)"""
        padded = jnp.pad(x, ((0, 0), (0, spans * per_span * chunk - length), *[(0, 0)] * (x.ndim - 2)))
        return jnp.moveaxis(padded.reshape(rows, spans, per_span, chunk, *x.shape[2:]), 0, 2)

    run_span = jax.checkpoint(functools.partial(_span, rule), prevent_cse=False)
    grouped = state.reshape(rows, tokens.keys.shape[2], -1, *state.shape[2:])
    grouped, outputs = jax.lax.scan(
        lambda state, span: run_span(checkpoint_name(state, SAVED), span),
        grouped,
        jax.tree.map(by_span, tokens),
    )
    outputs = jnp.moveaxis(outputs, 2, 0).reshape(rows, spans * per_span * chunk, heads, -1)
    return checkpoint_name(outputs[:, :length], SAVED), grouped.reshape(state.shape)


def _span(rule: Rule, state: jax.Array, tokens: RecurrentTokens) -> tuple[jax.Array, jax.Array]:
    """Letters: chunk, row, group, head of the group, token, earlier token, key feature, value feature."""
    chunks, dtype = _as_chunks(tokens), tokens.values.dtype
    scores = product("cbgtk,cbgsk->cbgts", chunks.queries, chunks.keys, dtype)[:, :, :, None] * chunks.between

    def one_chunk(state: jax.Array, inputs: tuple[Chunks, jax.Array, Any]) -> tuple[jax.Array, jax.Array]:
        chunk, scores, prepared = inputs

        def read(keys: jax.Array) -> jax.Array:
            return chunk.from_state * product("bgtk,bghkv->bghtv", keys, state, dtype)

        written = rule.written(chunk, prepared, read)
        outputs = read(chunk.queries) + product("bghts,bghsv->bghtv", scores, written, dtype)
        left = chunk.between[..., -1, :, None] * written
        kept = chunk.from_state[..., -1:, :] * state
        return kept + product("bgsk,bghsv->bghkv", chunk.keys, left, dtype), outputs.astype(dtype)

    state, outputs = jax.lax.scan(one_chunk, state, (chunks, scores.astype(dtype), rule.prepare(chunks)))
    return state, jnp.moveaxis(outputs, 4, 2).reshape(tokens.values.shape)


def _as_chunks(tokens: RecurrentTokens) -> Chunks:
    """From arrays that start with (chunks, rows, tokens)."""
    groups = tokens.keys.shape[3]

    def by_head(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(*x.shape[:3], groups, x.shape[3] // groups, -1), 2, 4)

    example = jnp.cumsum(tokens.starts, axis=2)  # 0 for the one that the chunk before began.
    sees = jnp.tril(example[..., :, None] == example[..., None, :])
    # Summed within each example, so that not even a rounding error comes from its neighbour.
    decayed = by_head(jnp.matmul(sees.astype(jnp.float32), tokens.log_decays, precision="highest"))
    between = jnp.exp(jnp.where(sees[:, :, None, None], decayed - decayed.swapaxes(-1, -2), -jnp.inf))
    from_state = jnp.where((example == 0)[:, :, None, None, :, None], jnp.exp(decayed), 0)
    queries, keys = tokens.queries.swapaxes(2, 3), tokens.keys.swapaxes(2, 3)
    return Chunks(queries, keys, by_head(tokens.values), by_head(tokens.strengths), between, from_state)
