"""A matmul in which each group of consecutive rows has its own matrix.

TPUs run Megablox, JAX's Pallas kernel. Elsewhere a loop visits each group's tiles. Either way the work
follows the rows that the groups really have; `lax.ragged_dot` would multiply every row by every matrix.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_tune.compat import private_apis
from tpu_tune.ops.matmul import MatmulQuantization, rounded
from tpu_tune.ops.tuning import grouped_tiles, has_kernels, kernels_need_float32
from tpu_tune.sharding.target import Target

gmm, tgmm = private_apis.megablox_kernels()


@dataclass(frozen=True)
class Grouping:
    target: Target
    usual_rows: int
    """The rows in all groups together when the load is even. It sizes the tiles."""
    quantization: MatmulQuantization | None = None
    """Megablox takes no scales, so the operands are rounded to 8 bits and multiplied wide."""

    @property
    def megablox(self) -> bool:
        return self.target.is_tpu and has_kernels(self.target.device_kind)

    def operand_type(self, x: jax.Array) -> Any:
        """The kernel widens the other side itself."""
        return jnp.dtype(jnp.float32) if kernels_need_float32(self.target.device_kind) else x.dtype


class Groups(NamedTuple):
    sizes: jax.Array
    """(groups,) rows in each."""
    layer: jax.Array | None = None
    """Picks from banks that have a layer axis in front."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def grouped_matmul(
    x: jax.Array, banks: list[jax.Array], groups: Groups, execution: Grouping
) -> list[jax.Array]:
    """x (rows, inputs) times each of `banks` (groups, inputs, outputs).

    Rows after the last group are never read. In the result and the gradient they hold anything, even NaN.

    A frozen bank may be a whole stack (layers, groups, inputs, outputs). That spares a copy of the layer's
    slice, and it gets no gradient.
    """
    return [_product(x, bank, groups, execution) for bank in banks]


def _forward(x: jax.Array, banks: list[jax.Array], groups: Groups, execution: Grouping) -> Any:
    return grouped_matmul(x, banks, groups, execution), (x, banks, groups)


def _backward(execution: Grouping, saved: Any, d_ys: list[jax.Array]) -> Any:
    x, banks, groups = saved
    d_x, d_banks = None, []
    for bank, d_y in zip(banks, d_ys, strict=True):
        d_x = _product(d_y, bank, groups, execution, transposed=True, add_to=d_x)
        d_banks.append(_outer_product(x, d_y, groups.sizes, execution) if bank.ndim == 3 else None)
    return d_x, d_banks, None


grouped_matmul.defvjp(_forward, _backward)


def _product(
    x: jax.Array,
    bank: jax.Array,
    groups: Groups,
    execution: Grouping,
    transposed: bool = False,
    add_to: jax.Array | None = None,
) -> jax.Array:
    sizes, outputs = jnp.asarray(groups.sizes), bank.shape[-2 if transposed else -1]
    first: Any = 0 if groups.layer is None or bank.ndim == 3 else groups.layer * len(sizes)
    bank = jnp.reshape(bank, (-1, *bank.shape[-2:]))
    if r := execution.quantization:
        x = rounded(x, {-1: r.tile}, r.format)
        bank = rounded(
            bank,
            dict(zip((-1, -2) if transposed else (-2, -1), (r.tile, r.kernel_block), strict=True)),
            r.format,
        )
    if execution.megablox:
        tiles = grouped_tiles(
            execution.usual_rows // len(sizes), x.shape[1], outputs, execution.operand_type(x).itemsize
        )
        with _label(execution, sizes):
            # The kernel reads each group's matrix at the group's number less this offset.
            offset = jnp.asarray(-first, jnp.int32)
            y = gmm(
                _operand(x, tiles, execution),
                bank,
                sizes,
                x.dtype,
                tiles,
                group_offset=offset,
                transpose_rhs=transposed,
                interpret=execution.target.simulated,
            )
        return y[: len(x)] if add_to is None else y[: len(x)] + add_to
    tile, ends = _loop_tile(len(x), len(sizes), execution), jnp.cumsum(sizes)

    def one_tile(group: jax.Array, matrix: jax.Array, index: jax.Array, y: jax.Array) -> jax.Array:
        start, inside = _tile_rows(ends[group] - sizes[group] + index * tile, ends[group], tile, len(x))
        part, before = (jax.lax.dynamic_slice_in_dim(a, start, tile) for a in (x, y))
        part = jnp.einsum("ti,oi->to" if transposed else "ti,io->to", part, matrix)
        return jax.lax.dynamic_update_slice_in_dim(y, before + jnp.where(inside, part, 0), start, axis=0)

    used = jnp.argsort(sizes == 0, stable=True)  # In decoding, most groups are empty.

    def one_group(number: jax.Array, y: jax.Array) -> jax.Array:
        group = used[number]
        return jax.lax.fori_loop(
            0, -(-sizes[group] // tile), functools.partial(one_tile, group, bank[first + group]), y
        )

    y = jnp.zeros((len(x), outputs), x.dtype) if add_to is None else add_to
    return jax.lax.fori_loop(0, jnp.count_nonzero(sizes), one_group, y)


def _outer_product(x: jax.Array, d_y: jax.Array, sizes: jax.Array, execution: Grouping) -> jax.Array:
    """Each group's `x.T @ d_y`."""
    if r := execution.quantization:
        is_used = jnp.arange(len(x))[:, None] < sizes.sum()
        x, d_y = (rounded(jnp.where(is_used, a, 0), {-2: r.tile}, r.format) for a in (x, d_y))
    if execution.megablox:
        tiles = grouped_tiles(
            execution.usual_rows // len(sizes),
            x.shape[1],
            d_y.shape[1],
            execution.operand_type(x).itemsize,
            outer=True,
        )
        with _label(execution, sizes):
            return tgmm(
                _operand(x, tiles, execution).T,
                _operand(d_y, tiles, execution),
                sizes,
                x.dtype,
                tiles,
                interpret=execution.target.simulated,
            )
    tile = _loop_tile(len(x), len(sizes), execution)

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


def _loop_tile(rows: int, groups: int, execution: Grouping) -> int:
    """A group wastes half a tile, so it gets about four."""
    return min(rows, 256, max(8, execution.usual_rows // (4 * groups) // 8 * 8))


def _tile_rows(first: jax.Array, end: jax.Array, tile: int, rows: int) -> tuple[jax.Array, jax.Array]:
    """Where a tile starts once it is kept inside the array, and which of its rows are in `first:end`."""
    start = jnp.minimum(first, rows - tile)
    numbers = start + jnp.arange(tile)[:, None]
    return start, (numbers >= first) & (numbers < end)


def _operand(x: jax.Array, tiles: tuple[int, int, int], execution: Grouping) -> jax.Array:
    return jnp.pad(x.astype(execution.operand_type(x)), ((0, -len(x) % tiles[0]), (0, 0)))


def _label(execution: Grouping, sizes: jax.Array) -> Any:
    """Tells whoever prices the HLO how much of the kernel's buffers is in use."""
    return jax.named_scope(f"usually_{execution.usual_rows}_rows_in_{len(sizes)}_groups")
