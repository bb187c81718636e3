"""cuDNN's fused attention, on one GPU's rows and heads."""

import jax
import jax.numpy as jnp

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
    kernel = _public_kernel if jax.__version_info__ >= _SKIPS_MASK_GRADIENT else _kernel_without_mask_gradient
    return kernel(query, key, value, mask[:, None]).swapaxes(1, 2)[:, :, :tokens]


def _public_kernel(query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array) -> jax.Array:
    """Arrays are (rows, tokens, heads, head_dim), and the mask (rows, 1, tokens, tokens)."""
    return jax.nn.dot_product_attention(
        query, key, value, mask=mask, scale=1.0, is_causal=True, implementation="cudnn"
    )


def _kernel_without_mask_gradient(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array
) -> jax.Array:
    """The call that `_public_kernel` makes in later versions of JAX. Only earlier ones get here."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    unused = jnp.zeros(0, query.dtype)
    return cudnn._dot_product_attention(
        query,
        key,
        value,
        bias=cudnn.combine_bias_and_mask(None, mask, query.dtype),
        q_seqlen=unused,
        kv_seqlen=unused,
        q_offsets=unused,
        kv_offsets=unused,
        page_table_k=unused,
        page_table_v=unused,
        scale=1.0,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(True, False),  # There is a bias, and it gets no gradient.
        mask_type=cudnn.MaskType.CAUSAL,
        layout=cudnn.AttentionLayout.BTNH.value,
        sliding_window_length=None,
        cudnn_version=cudnn.check_cudnn_version(),
        return_residual=False,
    )
