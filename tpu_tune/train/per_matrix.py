"""Runs an optax transformation on stacked weights, as if each layer's and expert's were an array of its own.

The transformation sees a dict from path to one matrix (inputs, outputs) or one vector, so whatever it
factors, orthogonalizes or takes the norm of is a single matmul's. It is mapped over the stacks with `vmap`.
One that couples the weights, as a global norm does, cannot be mapped. It gets a list of matrices for each
stack instead, which takes longer to compile.
"""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Literal
from jax.sharding import NamedSharding, PartitionSpec

from tpu_tune.checkpoints.runs.state import OptimizerState
from tpu_tune.model.weight import Params, Role, Weight

SHARED = "shared"
"""In place of a weight's path, for state that belongs to none, such as a count."""


class StateKey(NamedTuple):
    """Where a leaf of optax's state is kept."""

    name: str
    """Its field, such as `mu`. That outlives changes to the way in which optax nests its states."""
    owner: str
    """A weight's path, or `SHARED`."""
    row: int | None = None
    """Its place in the list of a stack's matrices, if the transformation gets lists."""


FlatState = dict[StateKey, jax.Array]
Transform = Callable[[Any, Any, Any], tuple[Any, Any]]
"""(gradients, state, params) -> (updates, state), as optax's `update`."""


def stack_shape(weight: Weight) -> tuple[int, ...]:
    """Its leading dimensions: the layers and the experts, where it has them."""
    return weight.array_shape[: weight.stacked + weight.per_expert]


def matrix_shape(weight: Weight) -> tuple[int, ...]:
    return tuple(math.prod(weight.sizes[dim] for dim in side) for side in _sides(weight))


def as_matrices(weight: Weight, array: jax.Array) -> jax.Array:
    """The weight's array as (*stack_shape, *matrix_shape)."""
    return array.transpose(_axis_order(weight)).reshape(*stack_shape(weight), *matrix_shape(weight))


def from_matrices(weight: Weight, matrices: jax.Array) -> jax.Array:
    order = _axis_order(weight)
    unfolded = matrices.reshape([weight.array_shape[axis] for axis in order])
    return unfolded.transpose([order.index(axis) for axis in range(len(order))])


def _sides(weight: Weight) -> list[tuple[str, ...]]:
    """The named dimensions of a matrix's rows and of its columns. A table has a row for each token."""
    sides = [weight.inputs, weight.outputs]
    if weight.role in (Role.EMBEDDING, Role.TOKEN_ROWS):
        sides.reverse()
    return [side for side in sides if side]


def _axis_order(weight: Weight) -> list[int]:
    own = [weight.stacked + weight.dims.index(dim) for side in _sides(weight) for dim in side]
    return [*range(len(stack_shape(weight))), *own]


class PerMatrix:
    """`transformation(learning_rate)` over these `weights`. Making one traces it, and computes nothing."""

    def __init__(
        self, transformation: Callable[[Any], optax.GradientTransformation], weights: Sequence[Weight]
    ) -> None:
        self._transformation = transformation
        self._weights = {weight.path: weight for weight in weights}
        self._matrices = {w.path: jax.ShapeDtypeStruct(matrix_shape(w), jnp.float32) for w in weights}
        self._optax_state = jax.eval_shape(self._init, self._matrices)
        self.leaves: dict[StateKey, Any] = jax.eval_shape(self._flat, self._optax_state)
        """The shapes of the state for one matrix of each weight."""
        self.is_coupled, self.takes_learning_rate = self._dependencies()

    def state_like(self, trained: Mapping[str, jax.ShapeDtypeStruct]) -> Any:
        """The state's shapes and shardings.

        What has a value for each of a weight's is shaped and sharded like that weight. The rest, such as
        Adafactor's factors, is split over the layers and the experts as its weight is.
        """
        mesh = next(iter(trained.values())).sharding.mesh
        like = {}
        for key, leaf in self.leaves.items():
            if self._is_like_its_weight(key):
                like[key] = trained[key.owner].update(dtype=leaf.dtype)
                continue
            stack = self._stack_of(key.owner)
            axes = tuple(trained[key.owner].sharding.spec)[: len(stack)] if stack else ()
            sharding = NamedSharding(mesh, PartitionSpec(*axes))
            like[key] = jax.ShapeDtypeStruct((*stack, *leaf.shape), leaf.dtype, sharding=sharding)
        return _nested(like)

    def init(self, weights: Params) -> OptimizerState:
        def first_state(gradients: Any, _: Any, params: Any) -> tuple[Any, Any]:
            return gradients, self._init(params)

        zeros = {
            key: jnp.zeros((*self._stack_of(key.owner), *leaf.shape), leaf.dtype)
            for key, leaf in self.leaves.items()
        }
        _, state = self._run(first_state, weights, zeros, weights)
        return jax.tree.map(jnp.copy, state)  # A step cannot donate one buffer as a weight and as state.

    def update(
        self, gradients: Params, state: OptimizerState, weights: Params, learning_rate: jax.Array
    ) -> tuple[Params, OptimizerState]:
        """The updates in the weights' shapes, and the new state."""
        flat = {}
        for key in self.leaves:
            array = state[key.name][key.owner]
            if self._is_like_its_weight(key):
                array = as_matrices(self._weights[key.owner], array)
            flat[key] = array
        return self._run(self._transformation(learning_rate).update, gradients, flat, weights)

    def _run(
        self, transform: Transform, gradients: Params, state: FlatState, weights: Params
    ) -> tuple[Params, OptimizerState]:
        gradients, weights = (
            {path: as_matrices(weight, arrays[path]) for path, weight in self._weights.items()}
            for arrays in (gradients, weights)
        )
        run = self._on_lists if self.is_coupled else self._mapped
        updates, state = run(transform, gradients, state, weights)
        for key, leaf in self.leaves.items():
            state[key] = jnp.asarray(state[key], leaf.dtype)
            if self._is_like_its_weight(key):
                state[key] = from_matrices(self._weights[key.owner], state[key])
        return {path: from_matrices(self._weights[path], u) for path, u in updates.items()}, _nested(state)

    def _mapped(
        self, transform: Transform, gradients: Params, state: FlatState, weights: Params
    ) -> tuple[Params, FlatState]:
        """One `vmap` for each shape of stack. The others' weights are zeros there, and compile to nothing."""
        no_weights, no_state = optax.tree.zeros_like((self._matrices, self.leaves))
        shared = {key: array for key, array in state.items() if key.owner == SHARED}

        def on_one_matrix(own_gradients: Any, own_state: Any, own_weights: Any) -> tuple[Any, Any]:
            whole_state = self._unflat(self._optax_state, no_state | shared | own_state)
            updates, new = transform(no_weights | own_gradients, whole_state, no_weights | own_weights)
            new = self._flat(new)
            return {path: updates[path] for path in own_weights}, {key: new[key] for key in own_state}

        updates: dict[str, jax.Array] = {}
        new_state: FlatState = {}
        for stack in dict.fromkeys(map(self._stack_of, [SHARED, *self._weights])):
            mapped = on_one_matrix
            for _ in stack:
                mapped = jax.vmap(mapped)
            paths = [path for path in self._weights if self._stack_of(path) == stack]
            own_updates, own_state = mapped(
                {path: gradients[path] for path in paths},
                {key: array for key, array in state.items() if self._stack_of(key.owner) == stack},
                {path: weights[path] for path in paths},
            )
            updates |= own_updates
            new_state |= own_state
        return updates, new_state

    def _on_lists(
        self, transform: Transform, gradients: Params, state: FlatState, weights: Params
    ) -> tuple[Params, FlatState]:
        def unstacked(owner: str, array: jax.Array) -> Any:
            stack = self._stack_of(owner)
            return list(array.reshape(-1, *array.shape[len(stack) :])) if stack else array

        def stacked(owner: str, parts: Any) -> jax.Array:
            stack = self._stack_of(owner)
            return jnp.stack(parts).reshape(*stack, *parts[0].shape) if stack else parts

        gradients, weights = (
            {p: unstacked(p, a) for p, a in arrays.items()} for arrays in (gradients, weights)
        )
        rows: FlatState = {}
        for key, array in state.items():
            if self._stack_of(key.owner):
                rows |= {key._replace(row=row): part for row, part in enumerate(unstacked(key.owner, array))}
            else:
                rows[key] = array
        optax_state = self._unflat(jax.eval_shape(self._init, weights), rows, has_lists=True)
        updates, optax_state = transform(gradients, optax_state, weights)

        rows, new_state = self._flat(optax_state, has_lists=True), {}
        for key in state:
            if stack := self._stack_of(key.owner):
                parts = [rows[key._replace(row=row)] for row in range(math.prod(stack))]
                new_state[key] = stacked(key.owner, parts)
            else:
                new_state[key] = rows[key]
        return {path: stacked(path, parts) for path, parts in updates.items()}, new_state

    def _dependencies(self) -> tuple[bool, bool]:
        """Whether a result depends on another weight or on chance, and whether one does on the rate."""

        def update(learning_rate: Any, gradients: Any, state: FlatState, weights: Any) -> tuple[Any, Any]:
            optax_state = self._unflat(self._optax_state, state)
            updates, new = self._transformation(learning_rate).update(gradients, optax_state, weights)
            return updates, self._flat(new)

        rate = jax.ShapeDtypeStruct((), jnp.float32)
        program = jax.make_jaxpr(update)(rate, self._matrices, self.leaves, self._matrices).jaxpr
        paths, owners = {path: path for path in self._matrices}, {key: key.owner for key in self.leaves}
        inputs = jax.tree.leaves(("learning_rate", paths, owners, paths))
        origins = {variable: {name} for variable, name in zip(program.invars, inputs, strict=True)}

        def origins_of(variables: Sequence[Any]) -> set[str]:
            return set().union(*(origins.get(v, ()) for v in variables if not isinstance(v, Literal)))

        for equation in program.eqns:
            origins |= dict.fromkeys(equation.outvars, origins_of(equation.invars))
        results = zip(program.outvars, jax.tree.leaves((paths, owners)), strict=True)
        is_coupled = any(origins_of([result]) - {owner, SHARED, "learning_rate"} for result, owner in results)
        is_random = "random_bits" in str(program)  # Under `vmap`, all layers would draw the same numbers.
        return is_coupled or is_random, "learning_rate" in origins_of(program.outvars[: len(paths)])

    def _init(self, params: Any) -> Any:
        return self._transformation(jnp.float32(0)).init(params)

    def _stack_of(self, owner: str) -> tuple[int, ...]:
        return () if owner == SHARED else stack_shape(self._weights[owner])

    def _is_like_its_weight(self, key: StateKey) -> bool:
        return key.owner != SHARED and self.leaves[key].shape == self._matrices[key.owner].shape

    def _flat(self, optax_state: Any, has_lists: bool = False) -> FlatState:
        leaves = [jax.random.key_data(a) if _is_random_key(a) else a for a in jax.tree.leaves(optax_state)]
        return dict(zip(self._keys(optax_state, has_lists), leaves, strict=True))

    def _unflat(self, like: Any, state: FlatState, has_lists: bool = False) -> Any:
        leaves = [
            jax.random.wrap_key_data(state[key]) if _is_random_key(leaf) else state[key]
            for key, leaf in zip(self._keys(like, has_lists), jax.tree.leaves(like), strict=True)
        ]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    def _keys(self, optax_state: Any, has_lists: bool) -> list[StateKey]:
        """A key for each leaf. A field's name that comes again gets a number: `count`, `count_2`."""
        keys, seen = [], collections.Counter[StateKey]()
        for route, _ in jax.tree.leaves_with_path(optax_state):
            parts = [jax.tree_util.keystr((part,), simple=True) for part in route]
            owner = next((part for part in parts if part in self._weights), SHARED)
            row = int(parts[parts.index(owner) + 1]) if has_lists and self._stack_of(owner) else None
            fields = [part for part in parts if part != owner and not part.isdecimal()]
            key = StateKey(fields[-1] if fields else "state", owner, row)
            seen[key] += 1
            keys.append(key._replace(name=f"{key.name}_{seen[key]}") if seen[key] > 1 else key)
        return keys


@functools.lru_cache(8)
def per_matrix(transformation: Any, weights: tuple[Weight, ...]) -> PerMatrix:
    """Each of a plan's candidates asks for the same."""
    return PerMatrix(transformation, weights)


def _nested(flat: Mapping[StateKey, Any]) -> dict[str, dict[str, Any]]:
    nested: dict[str, dict[str, Any]] = {}
    for key, array in flat.items():
        nested.setdefault(key.name, {})[key.owner] = array
    return nested


def _is_random_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
