"""Gradient accumulation inside a loss, so that Keras's step differentiates it as it would any other."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from tpu_tune.model.weight import Params


def accumulated(
    loss_of: Callable[[Params, Any], tuple[jax.Array, Any]], trained: Params, batch: Any, microbatches: int
) -> tuple[jax.Array, Any]:
    """`loss_of(trained, batch)`, whose loss is a sum over rows, and whose other results are (rows, ...).

    Each microbatch's backward pass follows its forward pass, so only one's activations are held at a time.
    """
    weights = jax.lax.stop_gradient(trained)

    def add_microbatch(totals: Any, microbatch: Any) -> Any:
        (loss, results), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights, microbatch)
        return optax.tree.add(totals, (loss, gradients)), results

    # Every n-th row, so that each device gives a microbatch some of the rows that it holds.
    parts = jax.tree.map(lambda rows: rows.reshape(-1, microbatches, *rows.shape[1:]).swapaxes(0, 1), batch)
    (loss, gradients), results = jax.lax.scan(add_microbatch, (0.0, optax.tree.zeros_like(weights)), parts)
    results = jax.tree.map(lambda rows: rows.swapaxes(0, 1).reshape(-1, *rows.shape[2:]), results)
    return _with_gradients(loss, trained, gradients), results


@jax.custom_vjp
def _with_gradients(loss: jax.Array, trained: Params, gradients: Params) -> jax.Array:
    """`loss`, as a function of `trained` whose gradients are known."""
    return loss


_with_gradients.defvjp(
    lambda loss, _, gradients: (loss, gradients),
    lambda gradients, d_loss: (None, optax.tree.scale(d_loss, gradients), None),
)
