"""Splash attention, JAX's Pallas kernel for TPUs, on one device's rows and heads."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from tpu_tune.compat import private_apis
from tpu_tune.ops import splash_blocks
from tpu_tune.ops.tuning import kernels_need_float32, splash_block
from tpu_tune.sharding.target import Target


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array,
    *,
    window: int | None,
    target: Target,
    saved_as: str,
    cap: float | None = None,
    sinks: jax.Array | None = None,
    with_logsumexp: bool = False,
) -> Any:
    """See `tpu_tune.ops.attention` for the shapes. `with_logsumexp` adds a result, with no gradient.

    Blocks that share no example are skipped. Padding (segment 0) sees only the padding of computed blocks.
    """
    rows, heads, tokens, head_dim = query.shape
    dtype = query.dtype
    block = splash_block(tokens, head_dim)
    padding = -tokens % block
    extra = (0, padding)
    kernel_dtype = jnp.float32 if kernels_need_float32(target.device_kind) else dtype
    arrays = [jnp.pad(x.astype(kernel_dtype), ((0, 0), (0, 0), extra, (0, 0))) for x in (query, key, value)]
    arrays.append(jnp.pad(segments, ((0, 0), extra)))
    square = (block, block)  # Only the mask's function is kept, and that is the same at any size.
    mask = splash.LocalMask(square, (window - 1, 0), offset=0) if window else splash.CausalMask(square)
    static = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=block,
            block_kv_dq=block,
        ),
        residual_checkpoint_name=saved_as,
        save_residuals=with_logsumexp,
        attn_logits_soft_cap=cap,
        interpret=target.simulated,
    )
    sinks = None if sinks is None else sinks.astype(kernel_dtype)  # Their gradient has that type.
    run = functools.partial(_rows_joined, static, block, window, sinks)
    at_once = splash_blocks.rows_at_once(rows, tokens + padding, block, window, target.device_kind)
    if at_once == rows:
        results = run(*arrays)
    else:
        groups = [x.reshape(-1, at_once, *x.shape[1:]) for x in arrays]
        results = jax.lax.map(lambda some: run(*some), groups)
        results = [x.reshape(rows, *x.shape[2:]) for x in results]
    out = results[0][:, :, :tokens].astype(dtype)
    return (out, results[1][:, :, :tokens, 0]) if with_logsumexp else out


def _rows_joined(
    static: Any,
    block: int,
    window: int | None,
    sinks: jax.Array | None,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array,
) -> list[jax.Array]:
    """Runs the rows as one sequence, in which the block tables keep them apart.

    A `vmap` over rows with tables of their own would become a loop that copies every operand.
    """
    rows, heads, tokens, _ = query.shape

    def row_major(x: jax.Array) -> jax.Array:
        """Makes the matmuls around the kernel use its layout in memory, so that nothing is transposed."""
        # Only the default order is safe to ask for: JAX misreads a program's result that has another.
        return with_layout_constraint(x, Layout((0, 1, 2, 3)))

    over_keys, over_queries = splash_blocks.steps(segments, block, window)
    kernel = private_apis.splash_with_tables(static, over_keys, over_queries, segments.size)
    joined = [row_major(x.swapaxes(0, 1)).reshape(x.shape[1], rows * tokens, -1) for x in (query, key, value)]
    with jax.named_scope(f"joins_{rows}_rows"):  # Read by planning/pricing.py.
        out: Any = kernel(*joined, splash.SegmentIds(segments.ravel(), segments.ravel()), sinks)
    return [row_major(x.reshape(heads, rows, tokens, -1)).swapaxes(0, 1) for x in jax.tree.leaves(out)]
