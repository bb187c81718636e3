"""Mamba-2's state space model (arXiv 2405.21060). A token writes its value, whatever the state holds:

    written = strength · value

See `recurrence.py` for the rest. The paper calls the query C, the key B, the value x and the strength Δ.
"""

from collections.abc import Callable

import jax

from tpu_tune.ops import recurrence
from tpu_tune.ops.recurrence import Chunks, RecurrentTokens
from tpu_tune.ops.tuning import RecurrenceBlocks


def plain(tokens: RecurrentTokens, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    return recurrence.token_by_token(lambda value, strength, _: strength * value, tokens, state)


def chunked(
    tokens: RecurrentTokens, state: jax.Array, blocks: RecurrenceBlocks
) -> tuple[jax.Array, jax.Array]:
    return recurrence.in_chunks(_PlainWriting(), tokens, state, blocks)


class _PlainWriting:
    def prepare(self, chunks: Chunks) -> None:
        return None

    def written(self, chunk: Chunks, prepared: None, read: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return chunk.strengths * chunk.values
