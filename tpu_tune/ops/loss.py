"""Cross-entropy and log-probabilities straight from hidden states, a chunk of tokens at a time.

Only one chunk's logits ever exist, forward or backward. Tokens with a target are moved to the front, and the
loop stops after the last of them. The vocabulary stays sharded, and the chunk's tokens travel to it.

`cross_entropy` is fused: it computes the gradient with the loss, while the logits are at hand. That works
because every token has the same weight. `token_logprobs` serves any other loss, and computes the logits a
second time in the backward pass, once the tokens' weights are known.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import custom_vjp_primal_tree_values as primal_values
from jax.sharding import Mesh, PartitionSpec

from tpu_tune.ops.activations import soft_cap
from tpu_tune.ops.token_rows import TokenRows
from tpu_tune.ops.tuning import loss_chunk, vocabulary_axes
from tpu_tune.sharding.mesh import ROW_AXES, TOKEN_AXES, axis_size, fitting_spec
from tpu_tune.sharding.target import Target

Gradients = tuple[jax.Array | None, Any]
"""Of the hidden states, and of what is trained of the head. One that nothing needs is None."""


def cross_entropy(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    *,
    mesh: Mesh,
    target: Target,
    cap: float | None = None,
    chunk: int | None = None,
    vocab: int | None = None,
    token_rows: TokenRows | None = None,
) -> jax.Array:
    """The summed float32 loss of `hidden @ table.T` against `targets`, where those are not negative.

    Shapes: hidden (rows, tokens, width), table (vocab, width), targets (rows, tokens). `cap` soft-caps the
    logits. Rows from `vocab` on are padding. `token_rows` take the place of some.
    """
    head = _Head(table, token_rows)
    return _cross_entropy(*_padded(hidden, head, targets, mesh, target, cap, chunk, vocab))


def weighted_cross_entropy(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    *,
    mesh: Mesh,
    target: Target,
    cap: float | None = None,
    chunk: int | None = None,
    vocab: int | None = None,
    token_rows: TokenRows | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`cross_entropy` with float32 `weights` (rows, tokens), which get no gradient. It is fused too.

    Also gives whether each target has the largest logit, as (rows, tokens).
    """
    rows, tokens = targets.shape
    head = _Head(table, token_rows)
    hidden, head, targets, chunking = _padded(hidden, head, targets, mesh, target, cap, chunk, vocab)
    weights = jnp.pad(weights, ((0, targets.shape[0] - rows), (0, targets.shape[1] - tokens)))
    loss, is_likeliest = _weighted_cross_entropy(hidden, head, targets, weights, chunking)
    return loss, is_likeliest[:rows, :tokens]


def token_logprobs(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    *,
    mesh: Mesh,
    target: Target,
    cap: float | None = None,
    chunk: int | None = None,
    vocab: int | None = None,
    token_rows: TokenRows | None = None,
) -> jax.Array:
    """(rows, tokens) float32: `log_softmax(hidden @ table.T)` at `targets`, and 0 where those are negative.

    Takes the arguments of `cross_entropy`, which is minus its sum.
    """
    rows, tokens = targets.shape
    head = _Head(table, token_rows)
    return _token_logprobs(*_padded(hidden, head, targets, mesh, target, cap, chunk, vocab))[:rows, :tokens]


class _Head(NamedTuple):
    """Also holds their specs, and their gradients."""

    table: Any
    rows: Any
    """`TokenRows`, or None."""


class _Chunking(NamedTuple):
    """How the logits are split over devices and chunks."""

    mesh: Mesh
    vocab_axes: tuple[str, ...]
    vocab: int
    """Without padding."""
    cap: float | None
    chunk: int
    """The tokens that each device adds to a chunk."""

    @property
    def other_axes(self) -> tuple[str, ...]:
        return tuple(axis for axis in self.mesh.axis_names if axis not in self.vocab_axes)

    def specs(self, targets: jax.Array) -> tuple[PartitionSpec, _Head]:
        """Of any array that starts with (rows, tokens), and of the head."""
        per_token = fitting_spec(self.mesh, targets.shape, ROW_AXES, TOKEN_AXES)
        return per_token, _Head(PartitionSpec(self.vocab_axes, None), PartitionSpec())

    def on_each_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Wanted:
    """Which gradients to compute. Under LoRA the table is frozen, which saves a matmul."""

    hidden: bool
    table: bool
    rows: bool = False

    @classmethod
    def perturbed(cls, hidden: Any, head: _Head) -> "_Wanted":
        """From the arguments of a `custom_vjp`'s forward rule."""
        return cls(hidden.perturbed, head.table.perturbed, bool(head.rows and head.rows.values.perturbed))

    def only(self, of_hidden: Any, of_head: _Head) -> tuple[Any, _Head]:
        of_head = _Head(of_head.table if self.table else None, of_head.rows if self.rows else None)
        return of_hidden if self.hidden else None, of_head


def _padded(
    hidden: jax.Array,
    head: _Head,
    targets: jax.Array,
    mesh: Mesh,
    target: Target,
    cap: float | None,
    chunk: int | None,
    vocab: int | None,
) -> tuple[jax.Array, _Head, jax.Array, _Chunking]:
    """Pads the tokens and the vocabulary until the devices divide them."""
    rows, tokens, _ = hidden.shape
    vocab = vocab or len(head.table)
    axes = vocabulary_axes(rows * tokens // mesh.shape["batch"], vocab)
    shards = axis_size(mesh.shape, axes)
    extra = ((0, -rows % axis_size(mesh.shape, ROW_AXES)), (0, -tokens % axis_size(mesh.shape, TOKEN_AXES)))
    hidden = jnp.pad(hidden, (*extra, (0, 0)))
    targets = jnp.pad(targets, extra, constant_values=-1)
    table = jnp.pad(head.table, ((0, -len(head.table) % shards), (0, 0)))
    chunk = chunk or loss_chunk(table.shape[0] // shards, target.platform)
    return (
        hidden,
        _Head(table, head.rows),
        targets,
        _Chunking(mesh, axes, vocab, cap, max(1, chunk // shards)),
    )


class _DeviceChunks:
    """One device's tokens, those with a target first, and its shard of the table. For use in `shard_map`.

    A chunk is the same slice of tokens from every device that shares the vocabulary.
    """

    def __init__(self, hidden: jax.Array, head: _Head, targets: jax.Array, chunking: _Chunking) -> None:
        table, self._rows = head
        self._table, self._chunking, self._axes = table, chunking, chunking.vocab_axes
        self._shape = targets.shape
        hidden, targets = hidden.reshape(-1, hidden.shape[-1]), targets.reshape(-1)
        self._size = min(chunking.chunk, len(targets))
        self._order = jnp.argsort(targets < 0, stable=True)
        self.hidden, self.targets = self.sorted(hidden), self.sorted(targets, fill=-1)
        self._most_targets = jax.lax.pmax(jnp.sum(self.targets >= 0), self._axes)
        self._ids = jax.lax.axis_index(self._axes) * len(table) + jnp.arange(len(table))
        if self._rows:
            self._places = self._rows.places_in_shard(self._ids[0], len(table))
            self._table = table.at[self._places].set(self._rows.values.astype(table.dtype), mode="drop")

    def sorted(self, values: jax.Array, fill: int = 0) -> jax.Array:
        """(tokens, ...) in the chunks' order, padded to whole chunks."""
        padding = [(0, -len(values) % self._size)] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(values[self._order], padding, constant_values=fill)

    def unsorted(self, values: jax.Array) -> jax.Array:
        """Undoes `sorted`, and gives (rows, tokens, ...)."""
        return values[jnp.argsort(self._order)].reshape(*self._shape, *values.shape[1:])

    def loop(self, add_chunk: Callable[[jax.Array, Any], Any], start: Any) -> Any:
        """Folds `add_chunk(index, carry)` over the chunks that hold a target."""

        def has_targets(state: Any) -> jax.Array:
            # The first test is implied by the second. It shows the loop's bound to whoever prices the HLO.
            index = state[0]
            return (index < len(self.targets) // self._size) & (index * self._size < self._most_targets)

        def advance(state: Any) -> Any:
            index, carry = state
            carry = add_chunk(index, carry)
            return index + 1, carry

        return jax.lax.while_loop(has_targets, advance, (0, start))[1]

    def gather(self, index: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        """The whole chunk of each sorted array."""
        parts = (jax.lax.dynamic_slice_in_dim(array, index * self._size, self._size) for array in arrays)
        return [jax.lax.all_gather(part, self._axes, tiled=True) for part in parts]

    def store(self, index: jax.Array, array: jax.Array, chunk: jax.Array) -> jax.Array:
        """Writes this device's tokens of a whole chunk into a sorted array."""
        own = jax.lax.dynamic_slice_in_dim(chunk, jax.lax.axis_index(self._axes) * self._size, self._size)
        return jax.lax.dynamic_update_slice_in_dim(array, own, index * self._size, axis=0)

    def logits(self, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each (chunk, vocab shard): the logits with -inf for padding, those without, and y as one-hot."""
        products = jnp.einsum("th,vh->tv", x, self._table, preferred_element_type=jnp.float32)
        logits = unmasked = soft_cap(products, self._chunking.cap)
        if len(self._table) * jax.lax.axis_size(self._axes) != self._chunking.vocab:
            logits = jnp.where(self._ids < self._chunking.vocab, logits, -jnp.inf)
        return logits, unmasked, self._ids == y[:, None]

    def softmax_parts(self, logits: jax.Array, is_target: jax.Array) -> tuple[jax.Array, ...]:
        """The largest logit, `exp(logits - largest)`, its sum over all shards, and the target's logit."""
        largest = jax.lax.pmax(logits.max(axis=1), self._axes)
        exps = jnp.exp(logits - largest[:, None])
        own = exps.sum(axis=1), jnp.where(is_target, logits, 0).sum(axis=1)
        return largest, exps, *jax.lax.psum(own, self._axes)

    def likeliest(self, logits: jax.Array, largest: jax.Array) -> jax.Array:
        """(chunk,) the first id that has the `largest` logit, as `argmax` would give it."""
        ids = jnp.where(logits == largest[:, None], self._ids, self._chunking.vocab)
        return jax.lax.pmin(ids.min(axis=1), self._axes)

    def zero_gradients(self, wanted: _Wanted) -> Gradients:
        d_hidden = jnp.zeros_like(self.hidden) if wanted.hidden else None
        d_table = jnp.zeros(self._table.shape, jnp.float32) if wanted.table else None
        d_rows = jnp.zeros(self._rows.values.shape, jnp.float32) if wanted.rows else None
        return d_hidden, _Head(d_table, d_rows)

    def add_gradients(
        self, index: jax.Array, gradients: Gradients, d_logits: jax.Array, x: jax.Array, unmasked: jax.Array
    ) -> Gradients:
        """Takes a chunk's `d_logits` back through the soft cap and the matmul."""
        d_hidden, (d_table, d_rows) = gradients
        cap = self._chunking.cap
        if cap:
            d_logits *= jax.lax.optimization_barrier((1 - (unmasked / cap) ** 2).astype(x.dtype))
        d_logits = d_logits.astype(x.dtype)
        if d_hidden is not None:
            d_x = jax.lax.psum_scatter(d_logits @ self._table, self._axes, tiled=True)
            d_hidden = jax.lax.dynamic_update_slice_in_dim(d_hidden, d_x, index * self._size, axis=0)
        if d_table is not None:
            d_table += jnp.einsum("tv,th->vh", d_logits, x, preferred_element_type=jnp.float32)
        if d_rows is not None:
            own_columns = d_logits.at[:, self._places].get(mode="fill", fill_value=0)
            d_rows += jnp.einsum("tn,th->nh", own_columns, x, preferred_element_type=jnp.float32)
        return d_hidden, _Head(d_table, d_rows)

    def finished(self, gradients: Gradients) -> Gradients:
        """In the shapes and types of the inputs, with the head's summed over all devices' tokens."""
        d_hidden, (d_table, d_rows) = gradients
        if d_hidden is not None:
            d_hidden = self.unsorted(d_hidden)
        if d_table is not None and self._rows:
            d_table = d_table.at[self._places].set(0, mode="drop")
        if d_table is not None:
            d_table = jax.lax.psum(d_table.astype(self._table.dtype), self._chunking.other_axes)
        if d_rows is not None:
            total = jax.lax.psum(d_rows, self._chunking.mesh.axis_names)
            d_rows = dataclasses.replace(self._rows, values=total.astype(self._rows.values.dtype))
        return d_hidden, _Head(d_table, d_rows)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _cross_entropy(hidden: jax.Array, head: _Head, targets: jax.Array, chunking: _Chunking) -> jax.Array:
    return _loss_and_gradients(hidden, head, targets, chunking, _Wanted(False, False))[0]


def _cross_entropy_forward(
    hidden: Any, head: Any, targets: Any, chunking: _Chunking
) -> tuple[jax.Array, Gradients]:
    wanted = _Wanted.perturbed(hidden, head)
    return _loss_and_gradients(hidden.value, primal_values(head), targets.value, chunking, wanted)


def _cross_entropy_backward(_: _Chunking, gradients: Gradients, d_loss: jax.Array) -> tuple[Any, ...]:
    return *jax.tree.map(lambda gradient: (gradient * d_loss).astype(gradient.dtype), gradients), None


_cross_entropy.defvjp(_cross_entropy_forward, _cross_entropy_backward, symbolic_zeros=True)


def _loss_and_gradients(
    hidden: jax.Array, head: _Head, targets: jax.Array, chunking: _Chunking, wanted: _Wanted
) -> tuple[jax.Array, Gradients]:
    def on_device(hidden: jax.Array, head: _Head, targets: jax.Array) -> tuple[jax.Array, Gradients]:
        chunks = _DeviceChunks(hidden, head, targets, chunking)

        def add_chunk(index: jax.Array, carry: tuple[jax.Array, Gradients]) -> tuple[jax.Array, Gradients]:
            loss, gradients = carry
            x, y = chunks.gather(index, chunks.hidden, chunks.targets)
            logits, unmasked, is_target = chunks.logits(x, y)
            largest, exps, total, target_logit = chunks.softmax_parts(logits, is_target)
            loss += jnp.where(y >= 0, largest + jnp.log(total) - target_logit, 0).sum()
            # Stored, or the matmuls would read the float32 logits and take their exponential once a tile.
            exps = jax.lax.optimization_barrier(exps.astype(x.dtype))
            d_logits = exps * ((y >= 0) / total)[:, None] - is_target
            return loss, chunks.add_gradients(index, gradients, d_logits, x, unmasked)

        loss, gradients = chunks.loop(add_chunk, (jnp.zeros((), jnp.float32), chunks.zero_gradients(wanted)))
        return jax.lax.psum(loss, chunking.other_axes), chunks.finished(gradients)

    per_token, per_id = chunking.specs(targets)
    out_specs = PartitionSpec(), wanted.only(per_token, per_id)
    sharded = chunking.on_each_device(on_device, (per_token, per_id, per_token), out_specs)
    return sharded(hidden, head, targets)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _token_logprobs(hidden: jax.Array, head: _Head, targets: jax.Array, chunking: _Chunking) -> jax.Array:
    return _logprobs_and_logsumexp(hidden, head, targets, chunking)[0]


def _token_logprobs_forward(hidden: Any, head: Any, targets: Any, chunking: _Chunking) -> tuple[Any, Any]:
    inputs = hidden.value, primal_values(head), targets.value
    logprobs, logsumexp = _logprobs_and_logsumexp(*inputs, chunking)
    return logprobs, (_Wanted.perturbed(hidden, head), *inputs, logsumexp)


def _token_logprobs_backward(chunking: _Chunking, saved: Any, d_logprobs: jax.Array) -> tuple[Any, ...]:
    wanted, hidden, head, targets, logsumexp = saved

    def on_device(hidden: jax.Array, head: _Head, targets: jax.Array, *per_token: jax.Array) -> Any:
        chunks = _DeviceChunks(hidden, head, targets, chunking)
        in_order = [chunks.sorted(values.reshape(-1)) for values in per_token]

        def add_chunk(index: jax.Array, gradients: Gradients) -> Gradients:
            x, y, logsumexp, weight = chunks.gather(index, chunks.hidden, chunks.targets, *in_order)
            logits, unmasked, is_target = chunks.logits(x, y)
            d_logits = weight[:, None] * (is_target - jnp.exp(logits - logsumexp[:, None]))
            d_logits = jnp.where(y[:, None] >= 0, d_logits, 0)
            d_logits = jax.lax.optimization_barrier(d_logits.astype(x.dtype))  # As in the fused loss.
            return chunks.add_gradients(index, gradients, d_logits, x, unmasked)

        return chunks.finished(chunks.loop(add_chunk, chunks.zero_gradients(wanted)))

    per_token, per_id = chunking.specs(targets)
    in_specs = per_token, per_id, per_token, per_token, per_token
    sharded = chunking.on_each_device(on_device, in_specs, wanted.only(per_token, per_id))
    return *sharded(hidden, head, targets, logsumexp, d_logprobs), None


_token_logprobs.defvjp(_token_logprobs_forward, _token_logprobs_backward, symbolic_zeros=True)


def _logprobs_and_logsumexp(
    hidden: jax.Array, head: _Head, targets: jax.Array, chunking: _Chunking
) -> tuple[jax.Array, jax.Array]:
    def on_device(hidden: jax.Array, head: _Head, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        chunks = _DeviceChunks(hidden, head, targets, chunking)

        def add_chunk(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            x, y = chunks.gather(index, chunks.hidden, chunks.targets)
            logits, _, is_target = chunks.logits(x, y)
            largest, _, total, target_logit = chunks.softmax_parts(logits, is_target)
            logsumexp = largest + jnp.log(total)
            logprobs = jnp.where(y >= 0, target_logit - logsumexp, 0)
            return chunks.store(index, carry[0], logprobs), chunks.store(index, carry[1], logsumexp)

        zeros = jnp.zeros(chunks.targets.shape, jnp.float32)
        logprobs, logsumexp = chunks.loop(add_chunk, (zeros, zeros))
        return chunks.unsorted(logprobs), chunks.unsorted(logsumexp)

    per_token, per_id = chunking.specs(targets)
    sharded = chunking.on_each_device(on_device, (per_token, per_id, per_token), (per_token, per_token))
    return sharded(hidden, head, targets)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _weighted_cross_entropy(
    hidden: jax.Array, head: _Head, targets: jax.Array, weights: jax.Array, chunking: _Chunking
) -> tuple[jax.Array, jax.Array]:
    return _weighted_loss_and_gradients(hidden, head, targets, weights, chunking, _Wanted(False, False))[0]


def _weighted_forward(hidden: Any, head: Any, targets: Any, weights: Any, chunking: _Chunking) -> Any:
    wanted = _Wanted.perturbed(hidden, head)
    return _weighted_loss_and_gradients(
        hidden.value, primal_values(head), targets.value, weights.value, chunking, wanted
    )


def _weighted_backward(chunking: _Chunking, gradients: Gradients, d_results: Any) -> tuple[Any, ...]:
    return *_cross_entropy_backward(chunking, gradients, d_results[0]), None


_weighted_cross_entropy.defvjp(_weighted_forward, _weighted_backward, symbolic_zeros=True)


def _weighted_loss_and_gradients(
    hidden: jax.Array,
    head: _Head,
    targets: jax.Array,
    weights: jax.Array,
    chunking: _Chunking,
    wanted: _Wanted,
) -> tuple[tuple[jax.Array, jax.Array], Gradients]:
    def on_device(hidden: jax.Array, head: _Head, targets: jax.Array, weights: jax.Array) -> Any:
        chunks = _DeviceChunks(hidden, head, targets, chunking)
        in_order = chunks.sorted(jnp.where(targets >= 0, weights, 0).reshape(-1))

        def add_chunk(index: jax.Array, carry: Any) -> Any:
            loss, is_likeliest, gradients = carry
            x, y, weight = chunks.gather(index, chunks.hidden, chunks.targets, in_order)
            logits, unmasked, is_target = chunks.logits(x, y)
            largest, exps, total, target_logit = chunks.softmax_parts(logits, is_target)
            loss += jnp.where(weight != 0, weight * (largest + jnp.log(total) - target_logit), 0).sum()
            is_likeliest = chunks.store(index, is_likeliest, chunks.likeliest(logits, largest) == y)
            exps = jax.lax.optimization_barrier(exps.astype(x.dtype))  # As without weights.
            d_logits = exps * (weight / total)[:, None] - is_target * weight[:, None]
            return loss, is_likeliest, chunks.add_gradients(index, gradients, d_logits, x, unmasked)

        start = (
            jnp.zeros((), jnp.float32),
            jnp.zeros(chunks.targets.shape, bool),
            chunks.zero_gradients(wanted),
        )
        loss, is_likeliest, gradients = chunks.loop(add_chunk, start)
        results = jax.lax.psum(loss, chunking.other_axes), chunks.unsorted(is_likeliest)
        return results, chunks.finished(gradients)

    per_token, per_id = chunking.specs(targets)
    out_specs = (PartitionSpec(), per_token), wanted.only(per_token, per_id)
    sharded = chunking.on_each_device(on_device, (per_token, per_id, per_token, per_token), out_specs)
    return sharded(hidden, head, targets, weights)
