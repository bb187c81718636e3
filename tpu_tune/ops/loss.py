"""Cross-entropy straight from hidden states, a chunk of tokens at a time.

Only one chunk's logits ever exist. Three things make it fast:

- The gradient is computed with the loss, while the logits are at hand, so they are never computed twice.
- Tokens with a target are moved to the front, and the loop stops after the last of them.
- The vocabulary stays split over devices, and the chunk's tokens travel to it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from tpu_tune.ops.activations import soft_cap
from tpu_tune.ops.tuning import loss_chunk, vocabulary_axes
from tpu_tune.sharding.mesh import ROW_AXES, TOKEN_AXES, axis_size, fitting_spec
from tpu_tune.sharding.target import Target


def cross_entropy(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    *,
    mesh: Mesh,
    target: Target,
    cap: float | None = None,
    chunk: int | None = None,
) -> jax.Array:
    """The summed float32 loss of `hidden @ table.T` against `targets`, where those are not negative.

    Shapes: hidden (rows, tokens, width), table (vocab, width), targets (rows, tokens). `cap` soft-caps the
    logits.
    """
    rows, tokens, _ = hidden.shape
    vocab = table.shape[0]
    axes = vocabulary_axes(rows * tokens // mesh.shape["batch"], vocab)
    shards = axis_size(mesh.shape, axes)
    # Every device takes different tokens, so pad until the devices divide them.
    extra = ((0, -rows % axis_size(mesh.shape, ROW_AXES)), (0, -tokens % axis_size(mesh.shape, TOKEN_AXES)))
    hidden = jnp.pad(hidden, (*extra, (0, 0)))
    targets = jnp.pad(targets, extra, constant_values=-1)
    table = jnp.pad(table, ((0, -vocab % shards), (0, 0)))
    chunk = chunk or loss_chunk(table.shape[0] // shards, target.platform)
    return _loss(hidden, table, targets, mesh, axes, vocab, cap, max(1, chunk // shards))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5, 6, 7))
def _loss(hidden: jax.Array, table: jax.Array, targets: jax.Array, *static: Any) -> jax.Array:
    return _sharded(hidden, table, targets, (False, False), *static)[0]


def _loss_forward(hidden: Any, table: Any, targets: Any, *static: Any) -> tuple[jax.Array, Any]:
    wanted = (hidden.perturbed, table.perturbed)
    loss, *gradients = _sharded(hidden.value, table.value, targets.value, wanted, *static)
    return loss, gradients


def _loss_backward(*arguments: Any) -> tuple[jax.Array | None, ...]:
    *_, gradients, scale = arguments
    return *(None if g is None else (g * scale).astype(g.dtype) for g in gradients), None


_loss.defvjp(_loss_forward, _loss_backward, symbolic_zeros=True)


def _sharded(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    wanted: tuple[bool, bool],
    mesh: Mesh,
    axes: tuple[str, ...],
    vocab: int,
    cap: float | None,
    chunk: int,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """The loss, and the `wanted` gradients of hidden and table. `chunk` counts one device's tokens."""
    tokens_spec = fitting_spec(mesh, targets.shape, ROW_AXES, TOKEN_AXES)
    table_spec = PartitionSpec(axes, None)
    others = tuple(axis for axis in mesh.axis_names if axis not in axes)

    def on_device(hidden: jax.Array, table: jax.Array, targets: jax.Array) -> Any:
        loss, d_hidden, d_table = _device_loss(
            hidden.reshape(-1, hidden.shape[-1]), table, targets.reshape(-1), axes, vocab, cap, chunk, wanted
        )
        return (
            jax.lax.psum(loss, others),
            None if d_hidden is None else d_hidden.reshape(hidden.shape),
            None if d_table is None else jax.lax.psum(d_table.astype(table.dtype), others),
        )

    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(tokens_spec, table_spec, tokens_spec),
        out_specs=(PartitionSpec(), tokens_spec if wanted[0] else None, table_spec if wanted[1] else None),
        check_vma=False,
    )(hidden, table, targets)


def _device_loss(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    axes: tuple[str, ...],
    vocab: int,
    cap: float | None,
    chunk: int,
    wanted: tuple[bool, bool],
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """One device's part: hidden (tokens, width), table (its share of vocab, width), targets (tokens,)."""
    count = targets.shape[0]
    chunk = min(chunk, count)
    order = jnp.argsort(targets < 0, stable=True)
    hidden = jnp.pad(hidden[order], ((0, -count % chunk), (0, 0)))
    targets = jnp.pad(targets[order], (0, -count % chunk), constant_values=-1)
    most = jax.lax.pmax(jnp.sum(targets >= 0), axes)
    first_word = jax.lax.axis_index(axes) * table.shape[0]
    words = first_word + jnp.arange(table.shape[0])
    padded_vocab = table.shape[0] * jax.lax.axis_size(axes) != vocab

    def add_chunk(carry: Any) -> Any:
        index, loss, d_hidden, d_table = carry
        x, y = (
            jax.lax.all_gather(jax.lax.dynamic_slice_in_dim(a, index * chunk, chunk), axes, tiled=True)
            for a in (hidden, targets)
        )
        logits = capped = soft_cap(jnp.einsum("th,vh->tv", x, table, preferred_element_type=jnp.float32), cap)
        if padded_vocab:
            logits = jnp.where(words < vocab, logits, -jnp.inf)
        is_target = words == y[:, None]
        top = jax.lax.pmax(logits.max(axis=1), axes)
        odds = jnp.exp(logits - top[:, None])
        total, right = jax.lax.psum((odds.sum(axis=1), jnp.where(is_target, logits, 0).sum(axis=1)), axes)
        loss += jnp.where(y >= 0, top + jnp.log(total) - right, 0).sum()
        # Stored, or the matmuls below would read the wide logits and take their exponential once a tile.
        odds = jax.lax.optimization_barrier(odds.astype(x.dtype))
        d_logits = odds * ((y >= 0) / total)[:, None] - is_target
        if cap:
            d_logits *= jax.lax.optimization_barrier((1 - (capped / cap) ** 2).astype(x.dtype))
        d_logits = d_logits.astype(x.dtype)
        if wanted[0]:
            d_x = jax.lax.psum_scatter(d_logits @ table, axes, tiled=True)
            d_hidden = jax.lax.dynamic_update_slice_in_dim(d_hidden, d_x, index * chunk, axis=0)
        if wanted[1]:
            d_table += jnp.einsum("tv,th->vh", d_logits, x, preferred_element_type=jnp.float32)
        return index + 1, loss, d_hidden, d_table

    _, loss, d_hidden, d_table = jax.lax.while_loop(
        # The first test is implied by the second. It shows the loop's bound to whoever prices the HLO.
        lambda carry: (carry[0] < len(targets) // chunk) & (carry[0] * chunk < most),
        add_chunk,
        (
            0,
            jnp.zeros((), jnp.float32),
            jnp.zeros_like(hidden) if wanted[0] else None,
            jnp.zeros(table.shape, jnp.float32) if wanted[1] else None,
        ),
    )
    return loss, None if d_hidden is None else d_hidden[jnp.argsort(order)], d_table
