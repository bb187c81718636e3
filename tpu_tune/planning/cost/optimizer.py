"""What the optimizer costs one device."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from tpu_tune.sharding.layout import Layout
from tpu_tune.train.matrix_optimizers import NEWTON_SCHULZ_STEPS, MatrixOptimizer, Muon
from tpu_tune.train.optimizer import AdamW
from tpu_tune.train.per_matrix import matrix_shape, stack_shape


@dataclass(frozen=True)
class OptimizerCost:
    state_itemsize: float
    """Bytes of its state for each trained parameter."""
    working_bytes: float = 0.0
    """What an update holds for a while, once the activations are gone."""
    flops: float = 0.0

    @classmethod
    def of(cls, optimizer: AdamW | MatrixOptimizer, layout: Layout) -> "OptimizerCost":
        if isinstance(optimizer, AdamW):
            return cls(2 * jnp.dtype(optimizer.moments).itemsize)
        trained = {weight.path: layout.arrays[weight.path] for weight in optimizer.weights}
        state = jax.tree.leaves(optimizer.stacks.state_like(trained))
        state_bytes = sum(_own_values(array) * array.dtype.itemsize for array in state)
        state_itemsize = state_bytes / sum(map(_own_values, trained.values()))
        if not isinstance(optimizer, Muon):
            return cls(state_itemsize)

        working_bytes = flops = 0.0
        for weight in filter(Muon.orthogonalizes, optimizer.weights):
            array, side = trained[weight.path], min(matrix_shape(weight))
            matrices = math.prod(array.sharding.shard_shape(array.shape)[: len(stack_shape(weight))])
            # An iteration is X = aX + (bA + cAA)X, with the Gram matrix A = XXᵀ, which is not split.
            flops += NEWTON_SCHULZ_STEPS * (4 * side * _own_values(array) + 2 * matrices * side**3)
            working_bytes = max(working_bytes, 4 * (2 * _own_values(array) + 2 * matrices * side**2))
        return cls(state_itemsize, working_bytes, flops)


def _own_values(array: Any) -> int:
    return math.prod(array.sharding.shard_shape(array.shape))
