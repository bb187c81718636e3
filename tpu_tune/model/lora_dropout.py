"""Dropout on the adapters' inputs.

Whether a value is dropped is a hash of its token's seed, its layer, its module and its feature. So nothing is
kept between the passes: gradient checkpointing finds the same mask again, and each device, pipeline stage
and piece of an MLP computes its own part of it. The hash takes a tenth of the operations of JAX's Threefry,
which a TPU would run on its vector unit for every input of every adapter.
"""

import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np

LAYER_NUMBER = "layer_number"
"""In a layer's params, while dropout is on."""


def step_key(seed: int | jax.Array, step: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.key(jnp.uint32(seed), impl="threefry2x32"), step)


def token_seeds(key: jax.Array, tokens: jax.Array) -> jax.Array:
    """The `dropout_seeds` that the forward pass takes for a batch's tokens (..., rows, tokens), as uint32.

    A row is known by its tokens, and by how many equal rows come before it. Its place would not do, since
    load balancing deals the rows out by the mesh and the microbatch size.
    """
    rows = tokens.reshape(-1, tokens.shape[-1]).astype(jnp.uint32)
    slot_seeds = jax.random.bits(key, rows.shape[-1:], jnp.uint32)
    digests = _hashed(rows ^ slot_seeds).sum(axis=1)
    earlier_copies = jnp.tril(digests[:, None] == digests, k=-1).sum(axis=1, dtype=jnp.uint32)
    row_seeds = _hashed(digests + _hashed(earlier_copies))
    return _hashed(row_seeds[:, None] ^ slot_seeds).reshape(tokens.shape)


def dropout(
    x: jax.Array, rate: float, seeds: jax.Array, layer: jax.Array, module: str, first_feature: int = 0
) -> jax.Array:
    """x is (rows, tokens, features) or (rows, heads, tokens, head_dim), and `seeds` (rows, tokens).

    If x is a slice of the module's features, `first_feature` says where it starts.
    """
    heads, width = x.shape[1:-2], x.shape[-1]
    module_seed = _hashed(jnp.asarray(layer, jnp.uint32) + np.uint32(zlib.crc32(module.encode())))
    features = first_feature + jnp.arange(math.prod(heads) * width, dtype=jnp.uint32)
    feature_seeds = _hashed(module_seed + features).reshape(*heads, 1, width)
    own_seeds = _hashed(seeds ^ module_seed).reshape(len(x), *[1] * len(heads), -1, 1)
    is_kept = _hashed(own_seeds ^ feature_seeds) >= np.uint32(rate * 2**32)
    return (x * jnp.where(is_kept, np.float32(1 / (1 - rate)), 0)).astype(x.dtype)


def _hashed(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer: a permutation of uint32, in which each bit changes half of the others."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
