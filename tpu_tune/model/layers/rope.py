"""Rotary position embeddings (RoPE, arXiv 2104.09864), with the two halves of a head as the pairs."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Rotation(NamedTuple):
    """Each is (rows, 1, tokens, head_dim), and always float32: bfloat16 cannot count past 256."""

    cos: jax.Array
    sin: jax.Array

    def __call__(self, x: jax.Array, scale: float = 1.0) -> jax.Array:
        """Rotates and scales x (rows, heads, tokens, head_dim)."""
        cos, sin = self.cos * scale, self.sin * scale
        # A matmul swaps the halves and negates one, exactly. On a TPU it fuses, where slices would copy.
        size = x.shape[-1]
        turn = np.eye(size, k=size // 2) - np.eye(size, k=-size // 2)
        turned = jnp.matmul(x, turn.astype(x.dtype), precision="highest" if x.dtype == jnp.float32 else None)
        return (x * cos + turned * sin).astype(x.dtype)


@dataclass(frozen=True)
class RopeScaling:
    """Slows the rotary frequencies by `factor`."""

    factor: float
    band: tuple[int, float, float] | None = None
    """Llama 3's (context, low, high). Frequencies that turn more than `high` times in the context stay as
    they are, those that turn less than `low` times are slowed, and those between are blended."""

    def scaled(self, frequencies: np.ndarray) -> np.ndarray:
        kept = np.zeros_like(frequencies)
        if self.band:
            context, low, high = self.band
            turns = frequencies * context / (2 * np.pi)
            kept = np.clip((turns - low) / (high - low), 0, 1)
        return frequencies * (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    scaling: RopeScaling | None = None

    def rotation(self, positions: jax.Array, head_dim: int) -> Rotation:
        """For positions (rows, tokens)."""
        frequencies = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        if self.scaling:
            frequencies = self.scaling.scaled(frequencies)
        angles = positions[:, None, :, None].astype(jnp.float32) * np.tile(frequencies, 2).astype(np.float32)
        return Rotation(jnp.cos(angles), jnp.sin(angles))
