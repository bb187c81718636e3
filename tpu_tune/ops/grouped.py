"""Grouped matmul: each group of consecutive rows has its own matrix.

TPUs run Megablox, JAX's Pallas kernel. Elsewhere a loop visits each group's tiles. Either way the work
follows the rows that the groups really have; `lax.ragged_dot` would multiply every row by every matrix.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_tune.compat import private_apis
from tpu_tune.ops.matmul import MatmulQuantization, fake_quantize
from tpu_tune.ops.tuning import grouped_tiles, has_kernels, kernels_need_float32
from tpu_tune.sharding.target import Target

gmm, tgmm = private_apis.megablox_kernels()


@dataclass(frozen=True)
class Grouping:
    target: Target
    usual_rows: int
    """The rows in all groups together when the load is even. It sizes the tiles."""
    quantization: MatmulQuantization | None = None
    """Megablox takes no scales, so the operands are fake-quantized and multiplied in full precision."""

    @property
    def megablox(self) -> bool:
        return self.target.is_tpu and has_kernels(self.target.device_kind)

    def operand_type(self, x: jax.Array) -> Any:
        """The type that `x` must have. Megablox casts the other operand to it."""
        return jnp.dtype(jnp.float32) if kernels_need_float32(self.target.device_kind) else x.dtype


class Groups(NamedTuple):
    sizes: jax.Array
    """(groups,) rows in each."""
    layer: jax.Array | None = None
    """Picks from kernels that have a layer axis in front."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def grouped_matmul(
    x: jax.Array, kernels: list[jax.Array], groups: Groups, grouping: Grouping
) -> list[jax.Array]:
    """x (rows, inputs) times each of `kernels` (groups, inputs, outputs).

    Rows after the last group are never read. In the result and the gradient they hold anything, even NaN.

    A frozen kernel may be a whole stack (layers, groups, inputs, outputs). That spares a copy of the
    layer's slice, and it gets no gradient.
    """
    return [_product(x, kernel, groups, grouping) for kernel in kernels]


def _forward(x: jax.Array, kernels: list[jax.Array], groups: Groups, grouping: Grouping) -> Any:
    return grouped_matmul(x, kernels, groups, grouping), (x, kernels, groups)


def _backward(grouping: Grouping, saved: Any, d_ys: list[jax.Array]) -> Any:
    x, kernels, groups = saved
    d_x, d_kernels = None, []
    for kernel, d_y in zip(kernels, d_ys, strict=True):
        d_x = _product(d_y, kernel, groups, grouping, transposed=True, add_to=d_x)
        d_kernels.append(_outer_product(x, d_y, groups.sizes, grouping) if kernel.ndim == 3 else None)
    return d_x, d_kernels, None


grouped_matmul.defvjp(_forward, _backward)


def _product(
    x: jax.Array,
    kernel: jax.Array,
    groups: Groups,
    grouping: Grouping,
    transposed: bool = False,
    add_to: jax.Array | None = None,
) -> jax.Array:
    """Each group's `x @ kernel`, or with `transposed` its `x @ kernel.T`, plus `add_to`."""
    sizes = jnp.asarray(groups.sizes)
    first = 0 if groups.layer is None or kernel.ndim == 3 else groups.layer * len(sizes)
    kernel = jnp.reshape(kernel, (-1, *kernel.shape[-2:]))
    if quantization := grouping.quantization:
        inputs, outputs = (-1, -2) if transposed else (-2, -1)
        tiles = {inputs: quantization.tile, outputs: quantization.kernel_block}
        x = fake_quantize(x, {-1: quantization.tile}, quantization.format)
        kernel = fake_quantize(kernel, tiles, quantization.format)
    product = _megablox_product if grouping.megablox else _looped_product
    return product(x, kernel, sizes, first, grouping, transposed, add_to)


def _megablox_product(
    x: jax.Array,
    kernel: jax.Array,
    sizes: jax.Array,
    first: Any,
    grouping: Grouping,
    transposed: bool,
    add_to: jax.Array | None,
) -> jax.Array:
    """The groups' matrices start at `kernel[first]`."""
    outputs, itemsize = kernel.shape[-2 if transposed else -1], grouping.operand_type(x).itemsize
    tiles = grouped_tiles(grouping.usual_rows // len(sizes), x.shape[1], outputs, itemsize)
    with _label(grouping, sizes):
        # Megablox reads each group's matrix at the group's number less this offset.
        offset = jnp.asarray(-first, jnp.int32)
        y = gmm(
            _operand(x, tiles, grouping),
            kernel,
            sizes,
            x.dtype,
            tiles,
            group_offset=offset,
            transpose_rhs=transposed,
            interpret=grouping.target.simulated,
        )
    return y[: len(x)] if add_to is None else y[: len(x)] + add_to


def _looped_product(
    x: jax.Array,
    kernel: jax.Array,
    sizes: jax.Array,
    first: Any,
    grouping: Grouping,
    transposed: bool,
    add_to: jax.Array | None,
) -> jax.Array:
    outputs = kernel.shape[-2 if transposed else -1]
    tile, ends = _loop_tile(len(x), len(sizes), grouping), jnp.cumsum(sizes)

    def one_tile(group: jax.Array, matrix: jax.Array, index: jax.Array, y: jax.Array) -> jax.Array:
        start, inside = _tile_rows(ends[group] - sizes[group] + index * tile, ends[group], tile, len(x))
        part, before = (jax.lax.dynamic_slice_in_dim(a, start, tile) for a in (x, y))
        part = jnp.einsum("ti,oi->to" if transposed else "ti,io->to", part, matrix)
        return jax.lax.dynamic_update_slice_in_dim(y, before + jnp.where(inside, part, 0), start, axis=0)

    used = jnp.argsort(sizes == 0, stable=True)  # In decoding, most groups are empty.

    def one_group(number: jax.Array, y: jax.Array) -> jax.Array:
        group = used[number]
        tile_count = -(-sizes[group] // tile)
        return jax.lax.fori_loop(0, tile_count, functools.partial(one_tile, group, kernel[first + group]), y)

    y = jnp.zeros((len(x), outputs), x.dtype) if add_to is None else add_to
    return jax.lax.fori_loop(0, jnp.count_nonzero(sizes), one_group, y)


def _outer_product(x: jax.Array, d_y: jax.Array, sizes: jax.Array, grouping: Grouping) -> jax.Array:
    """Each group's `x.T @ d_y`, as (groups, inputs, outputs): the kernel's gradient."""
    if quantization := grouping.quantization:
        is_used = jnp.arange(len(x))[:, None] < sizes.sum()
        sides = {-2: quantization.tile}
        x, d_y = (fake_quantize(jnp.where(is_used, a, 0), sides, quantization.format) for a in (x, d_y))
    if grouping.megablox:
        tiles = grouped_tiles(
            grouping.usual_rows // len(sizes),
            x.shape[1],
            d_y.shape[1],
            grouping.operand_type(x).itemsize,
            outer=True,
        )
        with _label(grouping, sizes):
            return tgmm(
                _operand(x, tiles, grouping).T,
                _operand(d_y, tiles, grouping),
                sizes,
                x.dtype,
                tiles,
                interpret=grouping.target.simulated,
            )
    tile = _loop_tile(len(x), len(sizes), grouping)

    def one_group(group: Any) -> jax.Array:
        end, size = group

        def one_tile(index: jax.Array, total: jax.Array) -> jax.Array:
            start, inside = _tile_rows(end - size + index * tile, end, tile, len(x))
            left, right = (
                jnp.where(inside, jax.lax.dynamic_slice_in_dim(a, start, tile), 0) for a in (x, d_y)
            )
            return total + jnp.matmul(left.T, right, preferred_element_type=jnp.float32)

        zeros = jnp.zeros((x.shape[1], d_y.shape[1]), jnp.float32)
        return jax.lax.fori_loop(0, -(-size // tile), one_tile, zeros).astype(x.dtype)

    return jax.lax.map(one_group, (jnp.cumsum(sizes), sizes))


def _loop_tile(rows: int, groups: int, grouping: Grouping) -> int:
    """Rows in a tile. A group wastes half a tile on average, so it gets about four tiles."""
    return min(rows, 256, max(8, grouping.usual_rows // (4 * groups) // 8 * 8))


def _tile_rows(first: jax.Array, end: jax.Array, tile: int, rows: int) -> tuple[jax.Array, jax.Array]:
    """Where a tile starts once it is kept inside the array, and which of its rows are in `first:end`."""
    start = jnp.minimum(first, rows - tile)
    numbers = start + jnp.arange(tile)[:, None]
    return start, (numbers >= first) & (numbers < end)


def _operand(x: jax.Array, tiles: tuple[int, int, int], grouping: Grouping) -> jax.Array:
    return jnp.pad(x.astype(grouping.operand_type(x)), ((0, -len(x) % tiles[0]), (0, 0)))


def _label(grouping: Grouping, sizes: jax.Array) -> Any:
    """Tells planning/pricing.py how much of the kernel's buffers is in use."""
    return jax.named_scope(f"usually_{grouping.usual_rows}_rows_in_{len(sizes)}_groups")
