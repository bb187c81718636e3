"""The cache of a whole model: its arrays, its size, and copies from slot to slot."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_tune.model.config import ModelConfig
from tpu_tune.model.execution import Execution
from tpu_tune.model.layers.cache import lane_count
from tpu_tune.model.patterns import layer_kinds
from tpu_tune.ops.tuning import PAGE
from tpu_tune.sharding.mesh import axis_names, on_each_device


class CacheSize(NamedTuple):
    slots: int
    """How many sequences it holds."""
    length: int
    """The most tokens of each."""


class Cache(NamedTuple):
    arrays: tuple[dict[str, jax.Array], ...]
    """For each kind of layer, what its mixer keeps, as (slots, entries, ...)."""
    hidden: jax.Array
    """(slots, hidden): what the head takes for each sequence's next token."""


class Setup(NamedTuple):
    """All that the engine's programs are compiled for. The weights are arguments."""

    config: ModelConfig
    execution: Execution
    size: CacheSize

    def beside(self, params: Mapping[str, Any]) -> "Setup":
        """For programs that leave these weights where they lie."""
        specs = tuple((path, _spec_of(params[path])) for path in sorted(params))
        return self._replace(execution=dataclasses.replace(self.execution, weight_specs=specs))

    @property
    def mesh(self) -> Mesh:
        return self.execution.mesh

    @property
    def lanes(self) -> int:
        """See `model/layers/cache.py`. Slot s is number s % lane_slots in lane s // lane_slots."""
        return lane_count(self.mesh, self.size.slots)

    @property
    def lane_slots(self) -> int:
        return self.size.slots // self.lanes


def _spec_of(array: Any) -> PartitionSpec:
    """In one spelling, so that equal layouts share their programs."""
    spec, sizes = getattr(array.sharding, "spec", ()), getattr(array.sharding, "mesh", None)
    used = [tuple(axis for axis in axis_names(axes) if sizes and sizes.shape[axis] > 1) for axes in spec]
    return PartitionSpec(*(axes or None for axes in used), *[None] * (array.ndim - len(used)))


def cache_shapes(setup: Setup) -> Cache:
    """With each array's sharding."""

    def shaped(shape: tuple[int, ...], dtype: str, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(setup.mesh, spec))

    slots, dtype = setup.size.slots, setup.execution.dtype
    arrays = tuple(
        {
            name: shaped((slots, sum(entries), *array.shape), array.dtype, array.spec(setup.mesh, slots))
            for name, array in kind.config.mixer.cache_arrays(dtype).items()
        }
        for kind, entries in zip(layer_kinds(setup.config), _entries(setup), strict=True)
    )
    return Cache(arrays, shaped((slots, setup.config.hidden), dtype, PartitionSpec()))  # type: ignore[arg-type]


def as_stored(setup: Setup, cache: Cache) -> Cache:
    """Every program gives the cache back in the same sharding, so none is compiled for a second one."""
    shardings = jax.tree.map(lambda array: array.sharding, cache_shapes(setup))
    return jax.lax.with_sharding_constraint(cache, shardings)


@functools.partial(jax.jit, static_argnums=0)
def empty_cache(setup: Setup) -> Cache:
    return as_stored(setup, jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), cache_shapes(setup)))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_slots(setup: Setup, cache: Cache, copies: jax.Array, count: jax.Array) -> Cache:
    """Makes the first `count` of `copies`, each a source slot, a target slot and the source's tokens."""
    arrays = []
    for own, shapes, entries in zip(cache.arrays, cache_shapes(setup).arrays, _entries(setup), strict=True):
        copied = {}
        for name, array in own.items():
            spec, whole = shapes[name].sharding.spec, PartitionSpec()  # type: ignore[attr-defined]
            copy = functools.partial(_copy_filled_pages, entries, spec[0])
            copied[name] = on_each_device(copy, setup.mesh, (spec, whole, whole), spec)(array, copies, count)
        arrays.append(copied)
    targets = jnp.where(jnp.arange(len(copies)) < count, copies[:, 1], setup.size.slots)
    hidden = cache.hidden.at[targets].set(cache.hidden[copies[:, 0]], mode="drop")
    return as_stored(setup, Cache(tuple(arrays), hidden))


def _copy_filled_pages(
    entries: list[int],
    lane_axes: tuple[str, ...] | None,
    array: jax.Array,
    copies: jax.Array,
    count: jax.Array,
) -> jax.Array:
    """On one device's lane, for layers of so many `entries`. A step copies a page of every layer."""
    page_size = math.gcd(PAGE, *entries)  # A state is a page of one entry.
    pages = np.array(entries) // page_size
    first_pages = np.cumsum(pages) - pages
    lane_start = len(array) * jax.lax.axis_index(lane_axes) if lane_axes else 0

    def one_copy(index: jax.Array, by_page: jax.Array) -> jax.Array:
        source, target = copies[index, :2] - lane_start

        def one_page(page: jax.Array, by_page: jax.Array) -> jax.Array:
            places = first_pages + jnp.minimum(page, pages - 1)
            values = by_page[source, places]
            if lane_axes:
                values = jax.lax.psum(jnp.where((source >= 0) & (source < len(array)), values, 0), lane_axes)
            return by_page.at[target, places].set(values, mode="drop", wrap_negative_indices=False)

        filled = jnp.minimum((copies[index, 2] + page_size - 1) // page_size, pages.max())
        return jax.lax.fori_loop(0, filled, one_page, by_page)

    by_page = array.reshape(len(array), -1, page_size, *array.shape[2:])
    return jax.lax.fori_loop(0, count, one_copy, by_page).reshape(array.shape)


def _entries(setup: Setup) -> Iterator[list[int]]:
    """For each kind of layer, those that each of its layers has in a slot."""
    for kind in layer_kinds(setup.config):
        yield [setup.config.layers[layer].mixer.cache_entries(setup.size.length) for layer in kind.layers]
