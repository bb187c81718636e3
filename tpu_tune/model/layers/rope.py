"""Rotary position embeddings (RoPE, arXiv 2104.09864), and the ways to stretch them over longer texts."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpu_tune.ops.sequence_layout import SequenceLayout


class Pairing(NamedTuple):
    """Which of a head's features turn together."""

    size: int
    """The first so many do, and the others stay as they are."""
    interleaved: bool = False
    """Whether neighbours are the pairs, and not the two halves."""

    def spread(self, values: np.ndarray, head_dim: int) -> np.ndarray:
        """From a value for each pair to one for each feature. Those in no pair get 0."""
        both = np.repeat(values, 2) if self.interleaved else np.tile(values, 2)
        return np.pad(both, (0, head_dim - self.size))

    def quarter_turn(self, head_dim: int) -> np.ndarray:
        """The matrix that takes each pair (a, b) to (-b, a)."""
        pairs = np.arange(self.size // 2)
        first, second = (2 * pairs, 2 * pairs + 1) if self.interleaved else (pairs, pairs + len(pairs))
        matrix = np.zeros((head_dim, head_dim))
        matrix[first, second], matrix[second, first] = 1, -1
        return matrix


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rotation:
    """Each array is (rows, 1, tokens, head_dim), and always float32: bfloat16 cannot count past 256."""

    cos: jax.Array
    sin: jax.Array
    pairing: Pairing = field(metadata={"static": True})

    @classmethod
    def identity(cls, layout: SequenceLayout, head_dim: int) -> "Rotation":
        rows, tokens = layout.positions.shape
        zeros = jnp.zeros((rows, 1, tokens, head_dim), jnp.float32)
        return cls(zeros + 1, zeros, Pairing(head_dim))

    def __call__(self, x: jax.Array, scale: float | jax.Array = 1.0) -> jax.Array:
        """Rotates and scales x (rows, heads, tokens, head_dim)."""
        cos, sin = self.cos * scale, self.sin * scale
        # A matmul swaps each pair and negates one of it, exactly. On a TPU it fuses, where slices would copy.
        turn = self.pairing.quarter_turn(x.shape[-1]).astype(x.dtype)
        turned = jnp.matmul(x, turn, precision="highest" if x.dtype == jnp.float32 else None)
        return (x * cos + turned * sin).astype(x.dtype)


@dataclass(frozen=True)
class RopeScaling:
    """Slows the rotary frequencies by `factor`."""

    factor: float
    band: tuple[int, float, float] | None = None
    """Llama 3's (context, low, high). Frequencies that turn more than `high` times in the context stay as
    they are, those that turn less than `low` times are slowed, and those between are blended."""

    def scaled(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        kept = np.zeros_like(frequencies)
        if self.band:
            context, low, high = self.band
            turns = frequencies * context / (2 * np.pi)
            kept = np.clip((turns - low) / (high - low), 0, 1)
        return frequencies * (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class Yarn:
    """YaRN (arXiv 2309.00071). The pairs that turn more than `beta_fast` times in the `context` of
    pre-training stay as they are, those under `beta_slow` times are slowed by `factor`, with a ramp between.
    """

    factor: float
    context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    """Whether the ramp starts and ends on whole pairs."""

    def scaled(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        pairs = len(frequencies)

        def pair_that_turns(times: float) -> float:
            return pairs * math.log(self.context / (2 * math.pi * times), theta)

        start, end = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        start, end = max(start, 0), min(end, 2 * pairs - 1)
        slowed = np.clip((np.arange(pairs) - start) / (end - start or 1e-3), 0, 1)
        return frequencies * (1 - slowed + slowed / self.factor)

    def sharpening(self, weight: float) -> float:
        """The paper's √(1/t), by which queries and keys grow. DeepSeek gives it a `weight`."""
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))


@dataclass(frozen=True)
class LongRope:
    """LongRoPE (arXiv 2402.13753). Each pair has a factor of its own, and another in an example that is
    longer than `context`: there, for all of its tokens."""

    context: int
    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]

    def scaled(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        return frequencies / self.short_factors


@dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    scaling: RopeScaling | Yarn | LongRope | None = None
    amplitude: float = 1.0
    """Multiplies what rotates. transformers calls it the attention factor."""
    head_share: float = 1.0
    """Partial rotation: only this first part of a head rotates, as a smaller head would."""
    pair_share: float = 1.0
    """Proportional RoPE: only this fastest part of the pairs turns."""
    interleaved: bool = False

    def pairing(self, head_dim: int) -> Pairing:
        return Pairing(int(head_dim * self.head_share), self.interleaved)

    def rotation(self, layout: SequenceLayout, head_dim: int) -> Rotation:
        pairing = self.pairing(head_dim)
        plain = self.theta ** -(np.arange(0, pairing.size, 2) / pairing.size)
        plain[int(self.pair_share * pairing.size // 2) :] = 0

        def by_feature(values: np.ndarray) -> jax.Array:
            return jnp.asarray(pairing.spread(values, head_dim), jnp.float32)

        frequencies = by_feature(self.scaling.scaled(plain, self.theta) if self.scaling else plain)
        if isinstance(self.scaling, LongRope):
            is_long = layout.example_lengths()[:, None, :, None] > self.scaling.context
            frequencies = jnp.where(is_long, by_feature(plain / self.scaling.long_factors), frequencies)
        angles = layout.positions[:, None, :, None].astype(jnp.float32) * frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        if self.amplitude != 1:
            amplitudes = np.where(np.arange(head_dim) < pairing.size, self.amplitude, 1).astype(np.float32)
            cos, sin = cos * amplitudes, sin * amplitudes
        return Rotation(cos, sin, pairing)
