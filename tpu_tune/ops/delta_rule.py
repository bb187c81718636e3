"""The gated delta rule (arXiv 2412.06464). A token writes only what its key does not read yet:

    written = strength · (value - key · S)

See `recurrence.py` for the rest. The keys must have a length of at most 1, and the strengths be from 0 to 1.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from tpu_tune.ops import recurrence
from tpu_tune.ops.recurrence import Chunks, RecurrentTokens, product
from tpu_tune.ops.tuning import RecurrenceBlocks


def plain(tokens: RecurrentTokens, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    return recurrence.token_by_token(lambda value, strength, held: strength * (value - held), tokens, state)


def chunked(
    tokens: RecurrentTokens, state: jax.Array, blocks: RecurrenceBlocks
) -> tuple[jax.Array, jax.Array]:
    return recurrence.in_chunks(_DeltaRule(), tokens, state, blocks)


class _DeltaRule:
    """A token also reads what the earlier ones of its chunk wrote, so they solve a triangular system."""

    def prepare(self, chunks: Chunks) -> jax.Array:
        overlaps = product("cbgtk,cbgsk->cbgts", chunks.keys, chunks.keys, chunks.values.dtype)
        lower = jnp.tril(chunks.strengths * chunks.between * overlaps[:, :, :, None], -1)
        return _inverse_with_unit_diagonal(lower).astype(chunks.values.dtype)

    def written(
        self, chunk: Chunks, prepared: jax.Array, read: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        missing = chunk.strengths * (chunk.values - read(chunk.keys))
        return product("bghts,bghsv->bghtv", prepared, missing, chunk.values.dtype)


@jax.custom_vjp
def _inverse_with_unit_diagonal(lower: jax.Array) -> jax.Array:
    """(I + `lower`)⁻¹ for strictly lower triangles, by doubling the size of the blocks on the diagonal.

    A solver would take a row at a time. The power series has as few matmuls, but its terms reach 1e17 where a
    chunk's keys are alike.
    """
    size = lower.shape[-1]
    rows, columns = np.indices((size, size))

    def joining(block: int) -> jax.Array:
        """The entries between each two neighbouring blocks."""
        return jnp.where((rows // block) ^ (columns // block) == 1, lower, 0)

    inverse, block = jnp.eye(size) - joining(1), 2
    while block < size:
        inverse -= _matmul(_matmul(inverse, joining(block)), inverse)
        block *= 2
    return inverse


def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="high")


def _inverse_gradient(inverse: jax.Array, d_inverse: jax.Array) -> tuple[jax.Array]:
    return (-_matmul(_matmul(inverse.mT, d_inverse), inverse.mT),)


_inverse_with_unit_diagonal.defvjp(lambda lower: (_inverse_with_unit_diagonal(lower),) * 2, _inverse_gradient)
