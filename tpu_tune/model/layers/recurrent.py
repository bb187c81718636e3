"""What the recurrent mixers share: a short convolution, the recurrence on a mesh, their cache and their cost.

Their projections are fused as files have them, so that an adapter of PEFT's is one of ours.
"""

import abc
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from tpu_tune.model.layers.cache import CacheArray, LayerCache
from tpu_tune.model.layers.cost import DeviceShare, SublayerCost
from tpu_tune.model.layers.scope import LayerScope
from tpu_tune.model.layers.sublayer import Mixer
from tpu_tune.model.weight import Role, Weight
from tpu_tune.ops import costs, tuning
from tpu_tune.ops.activations import ACTIVATIONS, Activation
from tpu_tune.ops.recurrence import RecurrentTokens
from tpu_tune.ops.sequence_layout import SequenceLayout
from tpu_tune.ops.short_convolution import short_convolution
from tpu_tune.sharding.mesh import ROW_AXES, fitting_spec, on_each_device

OUTPUT, NORM = "recurrent/recurrent_output", "recurrent/norm"
_CONVOLUTION, _LOG_RATES, _STEP_BIAS = "recurrent/convolution", "recurrent/log_rates", "recurrent/step_bias"


class Convolved(NamedTuple):
    parts: list[jax.Array]
    cache: LayerCache | None


@dataclass(frozen=True, kw_only=True)
class Recurrent(Mixer):
    """See `ops/recurrence.py`."""

    heads: int
    groups: int
    """Of heads that share their queries and keys."""
    key_dim: int
    value_dim: int
    taps: int = 4
    convolution_bias: bool = False
    activation: Activation = "silu"
    """After the convolution."""

    SPLITS_TOKENS: ClassVar = False
    SOLVES: ClassVar[bool]
    """Whether its chunks solve a triangular system."""

    @abc.abstractmethod
    def _kernels(self, hidden: int) -> list[Weight]:
        """With the output's last."""

    @staticmethod
    @abc.abstractmethod
    def _chunked(
        tokens: RecurrentTokens, state: jax.Array, blocks: tuning.RecurrenceBlocks
    ) -> tuple[jax.Array, jax.Array]: ...

    @property
    def _key_channels(self) -> int:
        return self.groups * self.key_dim

    @property
    def _value_channels(self) -> int:
        return self.heads * self.value_dim

    @property
    def _channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self._key_channels + self._value_channels

    def _output_kernel(self, hidden: int) -> Weight:
        sizes = {"channels": self._value_channels, "hidden": hidden}
        return Weight.of(f"{OUTPUT}/kernel", Role.PROJECTION, ("channels",), **sizes)

    def _shared_weights(self) -> Iterator[Weight]:
        kernel = Weight.of(
            f"{_CONVOLUTION}/kernel", Role.CONVOLUTION, ("taps",), channels=self._channels, taps=self.taps
        )
        yield kernel
        if self.convolution_bias:
            yield kernel.bias()
        yield Weight.of(_LOG_RATES, Role.DECAY, heads=self.heads)
        yield Weight.of(_STEP_BIAS, Role.DECAY, heads=self.heads)

    def prepare(self, variants: Sequence[Mixer], layout: SequenceLayout) -> jax.Array:
        return layout.example_starts()

    def _convolved(self, layer: LayerScope, x: jax.Array, *heads_and_sizes: tuple[int, int]) -> Convolved:
        """x (rows, tokens, channels) through the convolution, as parts of (rows, tokens, heads, size)."""
        cache, reach, taps = layer.cache, self.taps - 1, layer.params[f"{_CONVOLUTION}/kernel"]
        x = jnp.where(layer.layout.is_real[..., None], x, 0)

        def advance(piece: tuple[jax.Array, jax.Array], earlier: jax.Array) -> tuple[jax.Array, jax.Array]:
            x, segments = piece
            latest = (segments != 0).sum(axis=1)[:, None, None] + jnp.arange(reach)[:, None]
            kept = jnp.take_along_axis(jnp.concatenate([earlier, x], axis=1), latest, axis=1)
            return short_convolution(x, taps, segments, earlier), kept

        if cache:
            y, cache = cache.recur("inputs", advance, (x, layer.layout.segments))
        else:
            nothing = jnp.zeros((len(x), reach, x.shape[2]), x.dtype)
            y = short_convolution(x, taps, layer.layout.segments, nothing)
        if self.convolution_bias:
            y += layer.params[f"{_CONVOLUTION}/bias"]
        ends = list(itertools.accumulate(map(math.prod, heads_and_sizes)))
        parts = jnp.split(ACTIVATIONS[self.activation](y).astype(x.dtype), ends[:-1], axis=-1)
        by_head = (
            part.reshape(*x.shape[:2], *shape) for part, shape in zip(parts, heads_and_sizes, strict=True)
        )
        return Convolved([layer.split(part, None, "model", None) for part in by_head], cache)

    def _steps(self, layer: LayerScope, x: jax.Array) -> jax.Array:
        """(rows, tokens, heads): how far each token moves a head's time on."""
        return jax.nn.softplus(x.astype(jnp.float32) + layer.params[_STEP_BIAS])

    def _recur(
        self,
        layer: LayerScope,
        cache: LayerCache | None,
        queries_keys_values: Sequence[jax.Array],
        steps: jax.Array,
        strengths: jax.Array,
    ) -> tuple[jax.Array, LayerCache | None]:
        """The outputs (rows, tokens, heads, value_dim). Padding leaves the state as it is."""
        (queries, keys, values), is_real = queries_keys_values, layer.layout.is_real[..., None]
        log_decays = jnp.where(is_real, -jnp.exp(layer.params[_LOG_RATES]) * steps, 0)
        tokens = RecurrentTokens(
            queries, keys, values, log_decays, jnp.where(is_real, strengths, 0), layer.prepared
        )
        run = functools.partial(
            self._chunked, blocks=tuning.recurrence_blocks(layer.execution.target.platform == "cpu")
        )
        if cache:
            return cache.recur("state", run, tokens._replace(starts=jnp.zeros_like(tokens.starts)))

        def from_zeros(own: RecurrentTokens) -> jax.Array:
            rows, _, heads, _ = own.values.shape
            return run(own, jnp.zeros((rows, heads, self.key_dim, self.value_dim), jnp.float32))[0]

        tokens, specs = _by_head(tokens, layer.execution.mesh)
        return on_each_device(from_zeros, layer.execution.mesh, (specs,), specs.values)(tokens), None

    def cache_arrays(self, dtype: str) -> dict[str, CacheArray]:
        return {
            "state": CacheArray((self.heads, self.key_dim, self.value_dim), "float32", self.heads),
            "inputs": CacheArray((self.taps - 1, self._channels), dtype),
        }

    def cost(self, device: DeviceShare, has_post_norm: bool) -> SublayerCost:
        """The factors count the trips to HBM or the copies of an array. They are not fitted."""
        *inputs, output = self._kernels(device.hidden)
        matmuls = [*(device.matmul(kernel, "qkv") for kernel in inputs), device.matmul(output, "residual")]
        heads = device.local(self.heads)
        groups = max(1.0, self.groups * heads / self.heads)
        chunk, per_span, spans = tuning.recurrence_blocks(device.tpu.chip.name == "cpu").cut(device.seq_len)

        projected = device.tokens * device.itemsize * sum(matmul.outputs for matmul in matmuls[:-1])
        outputs = device.tokens * device.itemsize * heads * self.value_dim
        state = 4 * device.rows * heads * self.key_dim * self.value_dim
        # For each chunk: its state, and float32 arrays as large as its scores and as its values.
        lanes = tuning.LANES if device.tpu.is_tpu else 1
        scores, values = (4 * device.rows * heads * chunk * max(n, lanes) for n in (chunk, self.value_dim))
        in_a_chunk = 2 * state + (8 if self.SOLVES else 3) * scores + (5 if self.SOLVES else 3) * values
        # Forward, again for the span's backward pass, that pass at twice the work, and any recomputation.
        passes = 5 if device.recomputes("attention") else 4
        seconds = costs.recurrence_seconds(
            device.tpu.chip,
            chunk,
            device.rows * groups,
            heads / groups,
            self.key_dim,
            self.value_dim,
            self.SOLVES,
        )
        return SublayerCost(
            matmuls=tuple(matmuls),
            saved_bytes={"qkv": projected, "attention": outputs + spans * state, "others": 4 * projected},
            working_bytes=4 * projected + per_span * in_a_chunk,
            streamed_bytes=12 * projected * device.streaming_passes + passes * spans * per_span * in_a_chunk,
            kernels=costs.Price(kernels=passes * spans * per_span * seconds),
            # The fused projection is split evenly, and its parts by head. It moves there in many pieces.
            collective_seconds=6 * costs.all_to_all_seconds(device.tpu, projected, device.model_axis),
        )


def _by_head(tokens: RecurrentTokens, mesh: Mesh) -> tuple[RecurrentTokens, RecurrentTokens]:
    """`tokens`, and the specs that give each device whole rows of some heads, with their queries and keys."""
    values = fitting_spec(mesh, tokens.values.shape, ROW_AXES, None, "model", None)
    if values[2]:  # With too few groups to go round, each device gets a copy of the one that its heads use.
        copies = mesh.shape["model"] // math.gcd(tokens.keys.shape[2], mesh.shape["model"])
        queries, keys = (jnp.repeat(x, copies, axis=2) for x in (tokens.queries, tokens.keys))
        tokens = tokens._replace(queries=queries, keys=keys)
    specs = values, values, values, *[PartitionSpec(*values[:3])] * 2, PartitionSpec(values[0])
    return tokens, RecurrentTokens._make(specs)
