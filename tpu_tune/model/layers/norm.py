"""RMSNorm and LayerNorm, computed in float32."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from tpu_tune.model.weight import Params, Role, Weight


@dataclass(frozen=True)
class Norm:
    epsilon: float = 1e-6
    offset: float = 0.0
    """Added to each stored scale. Gemma stores its scales less 1."""
    layer_norm: bool = False
    """LayerNorm, with a mean and a bias, in place of RMSNorm."""

    def weights(self, module: str, **size: int) -> Iterator[Weight]:
        yield Weight.of(f"{module}/scale", Role.SCALE, (), **size)
        if self.layer_norm:
            yield Weight.of(f"{module}/bias", Role.BIAS, (), **size)

    def __call__(self, params: Params, module: str, x: jax.Array) -> jax.Array:
        """Over the last dimension of `x`."""
        y = self.unweighted(x) * self.scale(params, module)
        if self.layer_norm:
            y += params[f"{module}/bias"]
        return y.astype(x.dtype)

    def unweighted(self, x: jax.Array, axes: tuple[int, ...] = (-1,)) -> jax.Array:
        """In float32."""
        y = x.astype(jnp.float32)
        if self.layer_norm:
            y -= jnp.mean(y, axis=axes, keepdims=True)
        return y * jax.lax.rsqrt(jnp.mean(y * y, axis=axes, keepdims=True) + self.epsilon)

    def scale(self, params: Params, module: str) -> jax.Array:
        return params[f"{module}/scale"].astype(jnp.float32) + self.offset
