"""Attention for a CPU, whose time goes into passes over the scores.

Queries are taken in blocks, each with only the keys that causality and the window leave it. The softmax's
division comes after the values, where the array is small.
"""

import jax
import jax.numpy as jnp

from tpu_tune.ops.activations import soft_cap
from tpu_tune.ops.tuning import cpu_query_block


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    allowed: jax.Array,
    window: int | None,
    cap: float | None,
    sinks: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The result, and the log-sum-exp (rows, heads, tokens) of each query's scores.

    `allowed` is (rows, query tokens, key tokens). It has to be causal, and to keep within `window`.
    """
    tokens = query.shape[2]
    size = cpu_query_block(tokens)
    blocks = []
    for start in range(0, tokens, size):
        queries = slice(start, start + size)
        keys = slice(max(0, start - window + 1) if window else 0, queries.stop)
        parts = query[:, :, queries], key[:, :, keys], value[:, :, keys], allowed[:, queries, keys]
        blocks.append(_block(*parts, cap, sinks))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=2), *blocks)


def _block(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    allowed: jax.Array,
    cap: float | None,
    sinks: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    rows, heads, tokens, size = query.shape
    kv_heads = key.shape[1]
    # The heads that share keys make one tall matrix, so that no gradient needs its scores transposed.
    stacked = query.reshape(rows, kv_heads, -1, size)
    scores = jnp.einsum("bktd,bksd->bkts", stacked, key, preferred_element_type=jnp.float32)
    by_head = soft_cap(scores, cap).reshape(rows, kv_heads, heads // kv_heads, tokens, -1)
    scores = jnp.where(allowed[:, None, None], by_head, -1e30).reshape(scores.shape)
    top = scores.max(-1, keepdims=True)
    if sinks is not None:
        sinks = jnp.repeat(sinks.astype(jnp.float32), tokens).reshape(kv_heads, -1, 1)
        top = jnp.maximum(top, sinks)
    top = jax.lax.stop_gradient(top)
    weights = jnp.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    if sinks is not None:
        total += jnp.exp(sinks - top)
    summed = jnp.einsum(
        "bkts,bksd->bktd", weights.astype(value.dtype), value, preferred_element_type=jnp.float32
    )
    attended = (summed / total).astype(value.dtype).reshape(rows, heads, tokens, -1)
    return attended, (top + jnp.log(total)).reshape(rows, heads, tokens)
