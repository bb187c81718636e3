"""Orders the chunks' transfers and work, so that each transfer overlaps with another chunk's work.

A TPU runs one ragged all-to-all at a time. Left alone, its compiler sends every chunk before it computes any.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.lax import optimization_barrier

Stage = Callable[[int, Any], Any]
"""From a chunk's index and its value before this stage, to its value after."""


def send_then_work(send: Stage, work: Stage, chunks: list[Any]) -> list[Any]:
    """The first chunk travels while the others are made, and each later one during the work before it.

    The backward pass is the mirror image.
    """
    if len(chunks) == 1:
        return [work(0, send(0, chunks[0]))]
    chunks = optimization_barrier([send(0, chunks[0]), *chunks[1:]])
    for n in range(1, len(chunks)):
        moved = [work(n - 1, chunks[n - 1]), send(n, chunks[n]), *chunks[n + 1 : n + 2]]
        chunks[n - 1 : n + 2] = optimization_barrier(moved)
    return [*chunks[:-1], work(len(chunks) - 1, chunks[-1])]


def work_then_send(work: Stage, send: Stage, chunks: list[Any]) -> list[Any]:
    """Its backward pass runs as `send_then_work` does.

    The compiler finds the forward order by itself. A barrier there would make the backward pass compute
    these results again, which it does not need.
    """
    if len(chunks) == 1:
        return [send(0, work(0, chunks[0]))]
    chunks = [work(0, chunks[0]), *chunks[1:]]
    for n in range(1, len(chunks)):
        recent = slice(max(0, n - 2), n + 1)
        chunks[recent] = _backward_barrier(chunks[recent])
        chunks[n - 1 : n + 1] = send(n - 1, chunks[n - 1]), work(n, chunks[n])
    *sent, last = _backward_barrier(chunks)
    return [*sent, send(len(sent), last)]


@jax.custom_vjp
def _backward_barrier(values: list[Any]) -> list[Any]:
    """The identity, with an optimization barrier in the backward pass alone."""
    return values


_backward_barrier.defvjp(lambda values: (values, None), lambda _, d: (optimization_barrier(d),))
