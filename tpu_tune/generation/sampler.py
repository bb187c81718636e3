"""Draws tokens from logits. Nothing is sorted, and the settings are arguments of the program."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpu_tune.config.sampling import SamplingSettings

_BLOCK = 256
_BITS_BELOW_TWO = 30


class Sampler(NamedTuple):
    seed: Any
    repetition_penalty: Any
    temperature: Any
    top_k: Any
    """0 for all."""
    top_p: Any
    min_p: Any

    @classmethod
    def of(cls, s: SamplingSettings) -> "Sampler":
        top_k = np.int32(min(s.top_k or 0, 2**31 - 1))
        penalty, temperature = np.float32(s.repetition_penalty), np.float32(s.temperature)
        return cls(np.uint32(s.seed), penalty, temperature, top_k, np.float32(s.top_p), np.float32(s.min_p))


def sample(sampler: Sampler, logits: jax.Array, indices: jax.Array, seen: jax.Array | None) -> jax.Array:
    """One token for each row of float32 `logits` (rows, vocab), with the rules that transformers has.

    `indices` (rows, 3) are those of the prompt, the sample and the token. With the seed, they alone decide
    the random numbers. `seen` (rows, vocab) marks the tokens that get the repetition penalty.
    """
    if seen is not None:
        penalty = sampler.repetition_penalty
        logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)

    def draw() -> jax.Array:
        weights = jnp.exp((logits - logits.max(axis=-1, keepdims=True)) / sampler.temperature)
        return jax.vmap(_draw, (None, 0, 0))(sampler.seed, indices, _filtered(sampler, weights))

    return jax.lax.cond(sampler.temperature > 0, draw, lambda: jnp.argmax(logits, axis=-1))


def logprobs_of(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits, tokens[:, None], axis=-1)[:, 0] - jax.nn.logsumexp(logits, axis=-1)


def _filtered(sampler: Sampler, weights: jax.Array) -> jax.Array:
    """Of `weights`, whose largest is 1. Tokens that tie with the last one that is kept stay too."""

    def top_k(weights: jax.Array) -> jax.Array:
        return _fewest(weights, lambda kept: kept.sum(axis=-1, keepdims=True) >= sampler.top_k)

    def top_p(weights: jax.Array) -> jax.Array:
        needed = sampler.top_p * weights.sum(axis=-1, keepdims=True)
        return _fewest(weights, lambda kept: jnp.sum(weights, -1, where=kept, keepdims=True) >= needed)

    weights = jax.lax.cond(sampler.top_k > 0, top_k, lambda same: same, weights)
    weights = jax.lax.cond(sampler.top_p < 1, top_p, lambda same: same, weights)
    return jnp.where(weights >= sampler.min_p, weights, 0)


def _fewest(weights: jax.Array, are_enough: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Keeps the fewest largest weights that are enough.

    Positive floats are in the order of their bits, so the threshold is found exactly, a bit at a time.
    """
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def one_bit(index: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << (_BITS_BELOW_TWO - 1 - index))
        return jnp.where(are_enough(bits >= higher), higher, threshold)

    threshold = jax.lax.fori_loop(0, _BITS_BELOW_TWO, one_bit, jnp.zeros((len(bits), 1), jnp.int32))
    return jnp.where((bits >= threshold) | (weights == 1), weights, 0)


def _draw(seed: jax.Array, indices: jax.Array, weights: jax.Array) -> jax.Array:
    """A block of tokens by its total weight, and then a token in it. That takes few random numbers.

    Both are Gumbel-max draws, which a rounding error changes only at a near tie.
    """
    key = jax.random.wrap_key_data(jnp.stack([seed, indices[0].astype(seed.dtype)]), impl="threefry2x32")
    key = jax.random.fold_in(jax.random.fold_in(key, indices[1]), indices[2])
    blocks = jnp.pad(weights, (0, -len(weights) % _BLOCK)).reshape(-1, _BLOCK)
    noise = jax.random.gumbel(key, (len(blocks) + _BLOCK,))
    block = jnp.argmax(jnp.log(blocks.sum(axis=1)) + noise[_BLOCK:])
    return block * _BLOCK + jnp.argmax(jnp.log(blocks[block]) + noise[:_BLOCK])
