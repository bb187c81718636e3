"""Decoding with ragged paged attention, JAX's Pallas kernel for TPUs, on the cache of `kv_rings.py`."""

import contextlib
import math

import jax
import jax.numpy as jnp

from tpu_tune.compat import private_apis
from tpu_tune.ops.kv_rings import Ring
from tpu_tune.ops.tuning import LANES, PAGE, has_paged_attention
from tpu_tune.sharding.target import Target

ragged_paged_attention = private_apis.ragged_paged_attention()

_PAGES_IN_A_BLOCK = 8
_QUERIES_IN_A_BLOCK = 8


def applies_to(cache: jax.Array, target: Target) -> bool:
    """The kernel takes heads of 128, in a number that fills the tiles of a TPU's memory."""
    _, _, keys_and_values, head_dim = cache.shape
    words = keys_and_values * cache.dtype.itemsize / 4
    has_shape = head_dim == LANES and keys_and_values > 1 and (words in (1, 2, 4) or words % 8 == 0)
    return has_shape and target.is_tpu and has_paged_attention(target.device_kind)


def attend_to_own_slots(
    query: jax.Array,
    cache: jax.Array,
    ring: Ring,
    slots: jax.Array,
    filled: jax.Array,
    cap: float | None,
    length: int,
    target: Target,
) -> jax.Array:
    """See the function of this name in `kv_rings.py`. No ring is larger than `length`."""
    rows, pages_in_a_slot = len(query), cache.shape[1] // PAGE
    pages = jnp.minimum(ring.first // PAGE + jnp.arange(math.ceil(length / PAGE)), pages_in_a_slot - 1)
    with private_apis.pallas_interpreted() if target.simulated else contextlib.nullcontext():
        attended = ragged_paged_attention(
            query[:, :, 0],
            cache.reshape(-1, PAGE, *cache.shape[2:]),
            jnp.maximum(filled, 1),  # It fetches a page for every row, so an idle one reads slot 0.
            jnp.maximum(slots, 0)[:, None] * pages_in_a_slot + pages,
            jnp.arange(rows + 1),
            jnp.array([rows]),
            soft_cap=cap,
            num_kv_pages_per_block=min(len(pages), _PAGES_IN_A_BLOCK),
            num_queries_per_block=math.gcd(rows, _QUERIES_IN_A_BLOCK),
        )
    return attended[:, :, None]
