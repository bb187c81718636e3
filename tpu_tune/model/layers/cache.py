"""What mixers keep for generation: a KV cache, or any other state. Each sequence has a slot in it.

The slots are split into lanes over the mesh axes that split rows of data. A row of tokens touches only its
own lane's slots, so reading and writing need no communication.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from tpu_tune.ops.kv_rings import Pasts
from tpu_tune.sharding.mesh import ROW_AXES, TOKEN_AXES, axis_size, fitting_spec, on_each_device

STATE_PIECE = 32
"""In prefill, a model with recurrent layers has each sequence start at a multiple of this in its row."""


class CacheArray(NamedTuple):
    """One entry of a layer's cache. The whole array is (slots, entries of all its layers, *shape)."""

    shape: tuple[int, ...]
    dtype: str
    heads: int = 1
    """The parts into which devices may split the first dimension."""

    def spec(self, mesh: Mesh, slots: int) -> PartitionSpec:
        """Axes that the slots cannot use split the heads, so that one prompt's cache is sharded too."""
        lanes, heads = fitting_spec(mesh, (slots, self.heads), ROW_AXES, (*TOKEN_AXES, *ROW_AXES))
        return PartitionSpec(lanes, None, heads)


def lane_count(mesh: Mesh, slots: int) -> int:
    return axis_size(mesh.shape, fitting_spec(mesh, (slots,), ROW_AXES)[0])


class CacheStep(NamedTuple):
    """Where the tokens (rows, tokens) of one pass belong. Prefill has a row for each lane, with pieces of
    several sequences in it. Decoding has a row of one token for each sequence, lane after lane."""

    slots: jax.Array
    """Each token's slot within its lane, or -1 for padding."""
    ends: jax.Array
    """For each token, the position after the last that this pass has of its sequence."""
    pasts: Pasts | None = None
    """Only in prefill."""


class LayerCache(NamedTuple):
    """One layer's view of the arrays of its kind, so that a write changes them in place."""

    arrays: dict[str, jax.Array]
    specs: dict[str, PartitionSpec]
    mesh: Mesh
    length: int
    """The most tokens of a sequence."""
    first: jax.Array
    """This layer's first entry in each slot."""
    is_last_reader: jax.Array
    """False if a later layer reads the same entries."""
    step: CacheStep
    positions: jax.Array

    def replaced(self, name: str, array: jax.Array) -> "LayerCache":
        return self._replace(arrays=self.arrays | {name: array})

    def recur(
        self, name: str, advance: Callable[[Any, jax.Array], tuple[jax.Array, jax.Array]], inputs: Any
    ) -> tuple[jax.Array, "LayerCache"]:
        """Runs a recurrence whose state is the layer's one entry of `name`, and starts as zeros.

        `advance(inputs, state)` gives outputs and the next state. Its inputs are arrays (rows, tokens, ...)
        with one sequence in each row, and then any padding, which must leave the state as it is.
        """
        lanes, _, heads = spec = self.specs[name]
        by_row, of_state = PartitionSpec(lanes), PartitionSpec(lanes, heads)

        def read(array: jax.Array, first: jax.Array, slots: jax.Array) -> jax.Array:
            return array[slots, first]

        def write(array: jax.Array, first: jax.Array, slots: jax.Array, state: jax.Array) -> jax.Array:
            return array.at[slots, first].set(state, mode="drop", wrap_negative_indices=False)

        def one_piece(array: jax.Array, piece: Any) -> tuple[jax.Array, jax.Array]:
            inputs, slots, positions = piece
            where, specs = (array, self.first, slots[:, 0]), (spec, PartitionSpec(), by_row)
            state = on_each_device(read, self.mesh, specs, of_state)(*where)
            is_new = (positions[:, 0] == 0).reshape(-1, *[1] * (state.ndim - 1))
            outputs, state = advance(inputs, jnp.where(is_new, 0, state))
            return on_each_device(write, self.mesh, (*specs, of_state), spec)(*where, state), outputs

        whole, (rows, tokens) = (inputs, self.step.slots, self.positions), self.positions.shape
        if tokens <= STATE_PIECE:
            array, outputs = one_piece(self.arrays[name], whole)
            return outputs, self.replaced(name, array)
        pieces = jax.tree.map(lambda x: x.reshape(rows, -1, STATE_PIECE, *x.shape[2:]).swapaxes(0, 1), whole)
        array, outputs = jax.lax.scan(one_piece, self.arrays[name], pieces)
        return outputs.swapaxes(0, 1).reshape(rows, tokens, *outputs.shape[3:]), self.replaced(name, array)
