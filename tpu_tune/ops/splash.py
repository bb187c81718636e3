"""Splash attention, JAX's Pallas kernel for TPUs, on one device's rows and heads."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from tpu_tune.cost.tuning import splash_block


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array,
    *,
    window: int | None,
    device_kind: str,
    saved_as: str,
    cap: float | None = None,
    interpret: bool = False,
) -> jax.Array:
    """See `tpu_tune.ops.attention` for the shapes."""
    _, heads, tokens, _ = query.shape
    dtype = query.dtype
    block = splash_block(tokens)
    extra = (0, -tokens % block)
    # The compiler refuses the kernel's bfloat16 operands on v3.
    inner = jnp.float32 if "v3" in device_kind else dtype
    query, key, value = (
        jnp.pad(x.astype(inner), ((0, 0), (0, 0), extra, (0, 0))) for x in (query, key, value)
    )
    segments = jnp.pad(segments, ((0, 0), extra))
    square = (query.shape[2],) * 2
    mask = splash.LocalMask(square, (window - 1, 0), offset=0) if window else splash.CausalMask(square)
    kernel = splash.make_splash_mha_single_device(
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
        attn_logits_soft_cap=cap,
        interpret=interpret,
    )
    out = jax.vmap(kernel)(query, key, value, splash.SegmentIds(segments, segments))
    return out[:, :, :tokens].astype(dtype)
