"""A second copy of the projections' kernels, in the form that a CPU multiplies a few tokens with fastest.

XLA's CPU matmul cannot read a layer in its stack, so the loop over layers copies every kernel at every step.
It then packs its right operand, which is one more copy. Here each layer's kernel is an array of its own, as
(outputs, inputs): a branch picks it in place, and it goes on the left.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tpu_tune.model.weight import Params, Role, Weight
from tpu_tune.ops.quantized import SCALES

MATRICES, MATRIX_ROW = "_matrices", "_matrix_row"
"""After a kernel's path: a tuple of its layers' matrices, and a stack of each layer's index in that."""

_FEWEST_VALUES = 2**16
"""In one layer's kernel. A smaller one stays in the CPU's cache while it is copied."""


def copied_paths(weights: Mapping[str, Weight], params: Mapping[str, Any]) -> list[str]:
    return [
        path
        for path, weight in weights.items()
        if weight.role is Role.PROJECTION and weight.stacked and not weight.per_expert
        if math.prod(weight.shape) >= _FEWEST_VALUES and path + SCALES not in params
    ]


def with_matrices(weights: Mapping[str, Weight], params: Params, dtype: str) -> dict[str, Any]:
    added: dict[str, Any] = {}
    for path in copied_paths(weights, params):
        weight, rows = weights[path], range(len(params[path]))
        added[path + MATRICES] = tuple(_matrix(weight, dtype, params[path], row) for row in rows)
        added[path + MATRIX_ROW] = jnp.arange(len(rows))
    return {**params, **added}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _matrix(weight: Weight, dtype: str, stack: jax.Array, row: int) -> jax.Array:
    order = [weight.dims.index(dim) for dim in (*weight.outputs, *weight.inputs)]
    return stack[row].transpose(order).reshape(-1, weight.fan_in).astype(dtype)


def multiply(weight: Weight, x: jax.Array, matrices: Sequence[jax.Array], row: jax.Array) -> jax.Array:
    """As a projection takes and gives them, tokens come before the last feature."""
    rows, tokens = len(x), x.shape[-2]
    columns = jnp.moveaxis(x, -2, 1).reshape(rows * tokens, -1).T
    product = jax.lax.switch(row, [functools.partial(jax.lax.dot, matrix) for matrix in matrices], columns)
    features = (weight.shape[weight.dims.index(dim)] for dim in weight.outputs)
    return jnp.moveaxis(product.T.reshape(rows, tokens, *features), 1, -2)
