"""cuDNN's fused attention, on one GPU's rows and heads."""

import jax
import jax.numpy as jnp

from tpu_tune.compat import private_apis

_SKIPS_MASK_GRADIENT = (0, 11, 2)
"""Before this version, JAX has cuDNN compute a (rows, 1, tokens, tokens) gradient even for a boolean mask."""


def attention(query: jax.Array, key: jax.Array, value: jax.Array, allowed: jax.Array) -> jax.Array:
    """See `tpu_tune.ops.attention` for the shapes. `allowed` is (rows, tokens, tokens), and causal."""
    tokens = query.shape[2]
    extra = (0, tokens % 2)  # cuDNN takes a mask only at even lengths.
    query, key, value = (
        jnp.pad(x, ((0, 0), (0, 0), extra, (0, 0))).swapaxes(1, 2) for x in (query, key, value)
    )
    # The added token attends to itself, so that its softmax is not empty.
    mask = jnp.pad(allowed, ((0, 0), extra, extra)) | jnp.eye(tokens + extra[1], dtype=bool)
    kernel = private_apis.cudnn_attention_without_mask_gradient
    if jax.__version_info__ >= _SKIPS_MASK_GRADIENT:
        kernel = _public_kernel
    return kernel(query, key, value, mask[:, None]).swapaxes(1, 2)[:, :, :tokens]


def _public_kernel(query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array) -> jax.Array:
    """Arrays are (rows, tokens, heads, head_dim), and the mask (rows, 1, tokens, tokens)."""
    return jax.nn.dot_product_attention(
        query, key, value, mask=mask, scale=1.0, is_causal=True, implementation="cudnn"
    )
