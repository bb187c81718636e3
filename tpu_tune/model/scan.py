"""Runs a model's layers as loops over their stacks, so that compile time stays flat in depth."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpu_tune.model.execution import Execution
from tpu_tune.model.patterns import LayerKind, Pattern, Repeat, layer_count
from tpu_tune.model.weight import Params
from tpu_tune.moe.routing import RouterStats


class Stacks(NamedTuple):
    """Arrays with a row for each of some layers, by path: weights, and inputs that a layer has to itself."""

    trained: Params
    """All that may need a gradient."""
    frozen: Params
    whole: Params
    """Frozen ones that a layer takes whole, to read its row in place."""


class StackInfo(NamedTuple):
    name: str
    """What a layer calls its row."""
    layers: tuple[int, ...]


class Carried(NamedTuple):
    """What goes from one layer to the next."""

    x: jax.Array
    """(rows, tokens, hidden) the residual stream."""
    shared: Params
    caches: tuple[dict[str, jax.Array], ...] = ()
    """In decoding: the stacked cache of each kind of layer."""


RunLayer = Callable[[Carried, Params], tuple[Carried, RouterStats | None]]
"""One kind of layer, as a function of what comes in and of the layer's rows, by their names."""


class LayerLoops:
    """Every result has the balance of the layers with experts, stacked in their order, or None."""

    def __init__(
        self,
        kinds: Sequence[LayerKind],
        programs: Sequence[RunLayer],
        stacks: Stacks,
        infos: Mapping[str, StackInfo],
        execution: Execution | None,
    ) -> None:
        """Without an `execution` there is no gradient checkpointing, as in decoding."""
        self._kinds, self._programs, self._stacks, self._infos = kinds, programs, stacks, infos
        self._execution = execution
        self._sources = jax.lax.stop_gradient(stacks.trained)
        self._indexed_layer = functools.cache(self._make_indexed_layer)

    def run_all(self, pattern: Pattern, carried: Carried) -> tuple[Carried, RouterStats | None]:
        if len(self._kinds) > 1:
            (carried, _), balance = self.run(pattern, (carried, self._stacks.trained), 0, is_scanned=False)
            return carried, balance

        # Where all layers are alike, the stacks are the scan's own inputs, and their gradients its outputs.
        def one_layer(carried: Carried, rows: Params) -> tuple[Carried, RouterStats | None]:
            return self._programs[0](carried, self._by_name({**rows, **self._stacks.whole}))

        rows = {**self._stacks.trained, **self._stacks.frozen}
        return jax.lax.scan(self._checkpointed(one_layer), carried, rows)

    def run(
        self, pattern: Pattern, state: tuple[Carried, Params], first: Any, is_scanned: bool = True
    ) -> tuple[tuple[Carried, Params], RouterStats | None]:
        """The layers from number `first` on, each of which looks its rows up in the whole stacks.

        Scanning over a part of a stack would copy that part. `state` hands the trained stacks on from layer
        to layer, only so that their gradients can be summed in place: see `take`.
        """
        balances = []
        for item in pattern:
            if isinstance(item, Repeat):
                firsts = first + layer_count(item.body) * jnp.arange(item.count)
                state, balance = jax.lax.scan(functools.partial(self.run, item.body), state, firsts)
                balances.append(jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), balance))
            else:
                state, balance = self._indexed_layer(item, is_scanned)(state, jnp.int32(first))
                balances.append(jax.tree.map(lambda part: part[None], balance))
            first += layer_count((item,))
        present = [balance for balance in balances if balance is not None]
        if not present:
            return state, None
        return state, jax.tree.map(lambda *parts: jnp.concatenate(parts), *present)

    def _make_indexed_layer(self, kind: int, is_scanned: bool) -> Callable[..., Any]:
        def own(stacks: Params) -> dict[str, jax.Array]:
            layer = self._kinds[kind].layers[0]
            return {path: stack for path, stack in stacks.items() if layer in self._infos[path].layers}

        sources, frozen, whole = own(self._sources), own(self._stacks.frozen), own(self._stacks.whole)

        def one_layer(state: tuple[Carried, Params], number: jax.Array) -> Any:
            carried, sinks = state
            row_of = functools.cache(functools.partial(_row, number))
            rows = {path: row_of(self._infos[path].layers) for path in (*sources, *frozen)}
            own_sinks, trained = take(own(sinks), sources, {path: rows[path] for path in sources})
            params = trained | {path: _sliced(stack, rows[path]) for path, stack in frozen.items()} | whole
            carried, balance = self._programs[kind](carried, self._by_name(params))
            return (carried, {**sinks, **own_sinks}), balance

        # Around the slicing too, or every layer would save a copy of its weights.
        return self._checkpointed(one_layer, is_scanned)

    def _checkpointed(self, run_layer: Callable[..., Any], is_scanned: bool = True) -> Callable[..., Any]:
        return self._execution.checkpointed(run_layer, is_scanned) if self._execution else run_layer

    def _by_name(self, params: Params) -> Params:
        return {self._infos[path].name: array for path, array in params.items()}


def _row(number: jax.Array, layers: tuple[int, ...]) -> jax.Array:
    """Where layer `number` lies in a stack of `layers`."""
    if layers == tuple(range(len(layers))):
        return number
    rows = np.searchsorted(layers, np.arange(layers[-1] + 1))
    return _sliced(jnp.asarray(rows, jnp.int32), number)


def _sliced(stack: jax.Array, row: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stack, row, keepdims=False, allow_negative_indices=False)


@jax.custom_vjp
def take(sinks: Any, sources: Any, rows: Any) -> tuple[Any, Any]:
    """A row of each of `sources`, whose gradient is added in place to that of `sinks`, which are handed on.

    Left to JAX, the gradient of every row would be as large as its stack.
    """
    return sinks, jax.tree.map(_sliced, sources, rows)


def _take_forward(sinks: Any, sources: Any, rows: Any) -> Any:
    return (sinks, jax.tree.map(_sliced, sources, rows)), rows


def _take_backward(rows: Any, gradients: tuple[Any, Any]) -> tuple[Any, None, None]:
    def add(total: jax.Array, part: jax.Array, row: jax.Array) -> jax.Array:
        summed = _sliced(total, row) + part
        return jax.lax.dynamic_update_index_in_dim(total, summed, row, 0, allow_negative_indices=False)

    return jax.tree.map(add, *gradients, rows), None, None


take.defvjp(_take_forward, _take_backward)
